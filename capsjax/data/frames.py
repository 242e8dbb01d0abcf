"""Examples that are a table's rows. An export carries a copy of this file, after `portable`."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from capsjax.data.images.portable import Format
from capsjax.errors import CapsjaxError

FIRST_PLACES = 5  # where values may start, after a label and IDs; 400 is a wavelength's heading
TRUTHS = {"true": 1, "yes": 1, "false": 0, "no": 0}
_MONTH = re.compile("(?i)(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}").fullmatch


def family_of(heading: str) -> str:
    """What the headings of one signal's columns share."""
    return re.sub(r"[-\d.,]+", "", heading)


def are_features(headings: Sequence[str]) -> bool:
    """Whether some columns are quantities of their own, as age is, and no signal's samples."""
    families = ["" if _MONTH(x.strip(" /_")) else x for x in map(family_of, headings)]
    counts = Counter(families)
    are_lettered = {"Z", "AA"} <= counts.keys()  # as a spreadsheet names its columns
    has_word = any(counts[x] == 1 for x in headings if x)  # unlike the t of t-2, t-1, t
    are_unlike = has_word or 2 * len(counts) > len(headings)
    return are_unlike and len(headings) > 1 and not are_lettered


def check_filled(
    features: np.ndarray, headings: Sequence[str], place: Callable[[int], str]
) -> None:
    """Unlike a gap in a signal, a missing feature has no neighbours to stand in for it."""
    for row, column in np.argwhere(np.isnan(features))[:1].tolist():
        raise CapsjaxError(
            f"{place(row)} has no {headings[column]!r}. Fill it in, or remove it. "
            "If a row is one signal, set data.axes=length."
        )


def headings_of(frame: Any) -> list[str]:
    """A data frame's headings. There are none if they only count its columns, or if any recurs."""
    own = list(getattr(frame, "columns", ())) if hasattr(frame, "to_numpy") else []
    is_counted = any(own == [*range(x, x + len(own))] for x in range(FIRST_PLACES))
    names = [str(x).strip() for x in own]
    return [] if is_counted or len({*names}) < len(names) else names


def columns_of(frame: Any, headings: Sequence[str], *, may_shorten: bool = False) -> Any:
    """A data frame's columns with these headings, in their order.

    Other columns are dropped, but those that continue a signal only with `may_shorten`.
    """
    given = headings_of(frame)
    plain = _plain if all(len({*map(_plain, x)}) == len(x) for x in (given, headings)) else str
    own, wanted = dict(zip(map(plain, given), frame.columns, strict=True)), [*map(plain, headings)]
    families = set() if may_shorten else {*map(family_of, wanted)}
    further = {x for x in own if family_of(x) in families} - {*wanted}
    if odd := {*wanted} - own.keys() or further:
        raise CapsjaxError(
            f"Only one of the data frame and the training data has the column {min(odd)!r}. Give "
            "them the same headings or, if the columns are in order, pass the frame's to_numpy()."
        )
    return frame[[own[x] for x in wanted]]


def _plain(heading: str) -> str:
    return re.sub(r"\.0+$", "", heading).casefold()


def by_headings(images: Any, layout: Sequence[Sequence[str]], to: Format) -> Any:
    """The examples in data frames, or in their rows. `layout` has each channel's headings."""
    if not (headings := [x for channel in layout for x in channel]):
        return images
    if isinstance(images, list | tuple) or _holds_frames(images):
        if not all(hasattr(x, "to_numpy") for x in images):
            return images
        found = ((x, by_headings(x, layout, to)) for x in images)
        return [y for x, examples in found for y in ([x] if examples is x else examples)]
    frame = images
    if hasattr(images, "to_frame") and not {*headings}.isdisjoint(map(str, images.index)):
        frame = images.to_frame().T  # one row
    if not headings_of(frame):
        return images
    values = numbers_in(columns_of(frame, headings))
    if values.ndim > 2:  # each cell holds a list
        values = values[:, 0] if len(headings) == 1 else np.moveaxis(values, 1, -1)[:, None]
    elif (to.height, to.channels) == (1, len(headings)) and to.width > 1:
        return [values]  # one signal, with a row for each sample
    if to.values != "raw" and values.max(initial=0) > 1:
        values = as_bytes(values)
    return list(as_examples(values, layout, to.axes, is_image=to.height > 1))


def numbers_in(frame: Any) -> np.ndarray:
    """A data frame's values, with yes and no as 1 and 0."""
    if (values := frame.to_numpy()).dtype.kind in "biuf":
        return values
    rows = [[TRUTHS.get(x.lower(), x) if isinstance(x, str) else x for x in row] for row in values]
    try:
        values = np.array(rows)
        return values if values.dtype.kind in "biuf" else np.array(rows, np.float32)
    except (ValueError, TypeError) as error:
        raise CapsjaxError(f"The data frame's inputs must be numbers ({error}).") from None


def _holds_frames(images: Any) -> bool:
    """Whether it is a Series or an array of data frames, as `groupby` may give."""
    is_column = getattr(images, "ndim", 0) == 1 and images.dtype == object
    return is_column and all(hasattr(x, "to_numpy") for x in images)


def as_bytes(values: np.ndarray) -> np.ndarray:
    """As uint8 if that changes none, since a table has no types: its 15.0 is a grey level too."""
    small = np.nan_to_num(values).clip(0, 255).astype(np.uint8)
    return small if np.array_equal(values, small) else values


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
