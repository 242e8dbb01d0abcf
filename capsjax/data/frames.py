"""Examples that are a table's rows. An export carries a copy of this file, after `portable`."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from capsjax.data.images.portable import Format
from capsjax.errors import CapsjaxError


def headings_of(frame: Any) -> list[str]:
    """A data frame's headings. There are none if they only count its columns, or if any recurs."""
    own = list(getattr(frame, "columns", ())) if hasattr(frame, "to_numpy") else []
    is_counted = all(isinstance(x, int) for x in own) and (np.diff(own) == 1).all()
    names = [str(x).strip() for x in own]
    return [] if is_counted or len({*names}) < len(names) else names


def family_of(heading: str) -> str:
    """What the headings of one signal's columns share."""
    return re.sub(r"[-\d.,]+", "", heading)


def columns_of(frame: Any, headings: Sequence[str], *, may_crop: bool = False) -> Any:
    """A data frame's columns with these headings, in their order. Signals must stay whole."""
    own = dict(zip(headings_of(frame), frame.columns, strict=True))
    families = set() if may_crop else {*map(family_of, headings)}
    further = {x for x in own if family_of(x) in families} - {*headings}
    if odd := {*headings} - own.keys() or further:
        raise CapsjaxError(
            f"Only one of the data frame and the training data has the column {min(odd)!r}. Give "
            "them the same headings or, if the columns are in order, pass the frame's to_numpy()."
        )
    return frame[[own[x] for x in headings]]


def by_headings(images: Any, layout: Sequence[Sequence[str]], to: Format) -> Any:
    """A data frame's rows as examples, if `layout` has the training headings of each channel."""
    headings = [x for channel in layout for x in channel]
    if headings and hasattr(images, "to_frame") and headings[0] in images.keys():  # noqa: SIM118
        images = images.to_frame().T  # one row
    if not (headings and headings_of(images)):
        return images
    values = columns_of(images, headings).to_numpy()
    try:
        values = np.array(values.tolist()) if values.dtype == object else values
        values = values if values.dtype.kind in "biuf" else values.astype(np.float32)
    except (ValueError, TypeError) as error:
        raise CapsjaxError(f"The data frame's inputs must be numbers ({error}).") from None
    if values.ndim > 2:  # each cell holds a list
        values = values[:, 0] if len(headings) == 1 else np.moveaxis(values, 1, -1)[:, None]
    return list(as_examples(values, layout, to.axes, is_image=to.height > 1))


def as_examples(
    values: np.ndarray, layout: Sequence[Sequence[Any]], axes: str, *, is_image: bool
) -> np.ndarray:
    """Shapes a table's rows, in which one channel of `layout` follows another."""
    count, side = len(values), math.isqrt(values.shape[1])
    if axes or values.ndim > 2:
        return values
    if len(layout) > 1 and len({*map(len, layout)}) == 1:
        return values.reshape(count, len(layout), 1, -1).transpose(0, 2, 3, 1)
    return values.reshape(count, side, side) if is_image and side**2 == values.shape[1] else values
