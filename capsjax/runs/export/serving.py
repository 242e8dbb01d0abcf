"""Prepares an exported model's input. An export's reader ends with this file."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import ImageFile, UnidentifiedImageError

from capsjax.data.frames import by_headings
from capsjax.data.images.portable import (
    File,
    Format,
    check_scale,
    conform,
    decoded,
    is_one_example,
    listed,
    opened,
    scale_faults,
    turned,
    values_of,
)
from capsjax.errors import CapsjaxError


def prepare(images: Iterable[Any], about: Mapping[str, Any]) -> np.ndarray:
    """The model's input [batch, height, width, channels]. Bad input raises a ValueError or OSError.

    Args:
        images: each a path, an open file or its bytes, a Pillow image, or an array as in training.
            One image may also be given alone, and a table's rows as a data frame.
        about: the content of the export's JSON file.
    """
    to = SimpleNamespace(**about)
    images = by_headings(listed(images), about.get("columns", ()), to)
    if hasattr(images, "shape") and (array := np.asanyarray(images)).dtype.kind in "biuf":
        images = [array] if is_one_example(array.shape, to) else array
    batch = np.stack([_prepared(x, to) for x in images])
    if scale := about.get("scale"):
        check_scale(scale_faults(batch, **scale), scale["low"], scale["high"])
    return batch


def _prepared(image: Any, to: Format) -> np.ndarray:
    image = os.fspath(image) if isinstance(image, os.PathLike) else image
    try:
        return conform(decoded(image, to), to)
    except ImportError:  # tifffile or imagecodecs is missing
        return conform(stored_by_pillow(image), to)


def stored_by_pillow(file: File) -> np.ndarray:
    """Like `stored_values` with Pillow alone, for files whose values Pillow can read in full."""
    with suppress(UnidentifiedImageError), opened(file) as image:
        if image.format == "PNG":
            return turned(_png_by_pillow(image, file), image.getexif().get(274, 1))
        tags: Any = image.tag_v2  # pyright: ignore[reportAttributeAccessIssue]
        bits, kind = tags.get(258, (1,)), tags.get(339, (1,))[0]
        is_plain = (
            getattr(image, "n_frames", 1) == 1
            and len(bits) in (1, len(image.getbands()))
            # colour spaces that Pillow neither inverts nor converts
            and tags.get(262) in (1, 2, 3, 5)
            and tags.get(338, (2,)) == (2,)  # no premultiplied alpha
            and (kind, bits[0]) in ((1, 8), (1, 16), (2, 16), (2, 32), (3, 32))
            and (tags.get(284, 1) == 1 or bits[0] == 8)
            and 42113 not in tags  # a value that stands for no data
        )
        if is_plain:
            return values_of(image) if image.mode == "P" else _every_bit(image, file)
    raise CapsjaxError(
        "Pillow cannot read every value of this file: pip install tifffile imagecodecs."
    )


def _png_by_pillow(image: ImageFile.ImageFile, file: File) -> np.ndarray:
    clear, coding = image.info.get("transparency"), str(image.tile[0].args)
    if image.mode == "P":
        return np.asarray(image.convert("RGB" if clear is None else "RGBA"))
    if coding == "LA;16B":  # read its four bytes as RGBA, to keep them all
        image.tile = [x._replace(args="RGBA") for x in image.tile]
        return np.asarray(image).view(">u2")
    values = _every_bit(image.convert("L") if image.mode == "1" else image, file)
    if clear is None:
        return values
    clear = np.multiply(clear, {"L;2": 85, "L;4": 17}.get(coding, 1))
    opacity = (values != clear).any(-1, keepdims=True) * np.iinfo(values.dtype).max
    return np.concatenate([values, opacity], -1)


def _every_bit(image: Any, file: File) -> np.ndarray:
    """Reads 16-bit colour in full. Pillow keeps only high bytes, so read again byte-swapped."""
    if len(image.getbands()) == 1 or ";16" not in str(image.tile):
        return np.atleast_3d(image)

    def swapped(coding: Any) -> Any:
        if isinstance(coding, tuple):
            return (swapped(coding[0]), *coding[1:])
        is_big = coding.endswith("B") or (coding.endswith("N") and not np.little_endian)
        return coding[:-1] + ("L" if is_big else "B")

    with opened(file) as low:
        low.tile = [x._replace(args=swapped(x.args)) for x in low.tile]
        return np.asarray(image).astype(np.uint16) << 8 | np.asarray(low)
