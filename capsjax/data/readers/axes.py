"""`data.axes`: whether an array is an image or a signal, and where its channels are."""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from PIL import Image

from capsjax.config.schema import DataConfig
from capsjax.data.dataset import sample_rows
from capsjax.data.images.conforming import has_8_bits
from capsjax.data.images.portable import FEW_BANDS, has_channels_first, is_saved_array, kind_of
from capsjax.data.questions import Unclear
from capsjax.data.source import Source
from capsjax.errors import CapsjaxError

_FIRST, _LAST = "channels,height,width", "height,width,channels"
_OF_A_FILE = {"volumes": "depth,height,width", "channels first": _FIRST, "channels last": _LAST}


def find_axes(source: Source, config: DataConfig) -> str:
    """The source's `data.axes`, or "" for the usual order. Asks if several orders fit."""
    arrays = []
    for row in sample_rows(len(source), 8).tolist():
        item = source[row][0]
        if isinstance(item, str):
            with suppress(Exception):  # a broken file is named later
                arrays += _saved_array(item, lambda shape: config.axes or _is_unclear(shape))
        elif not isinstance(item, bytes | Image.Image):
            arrays.append(np.asarray(item))
    if config.axes:
        count = len(config.axes.split(","))
        if not arrays or arrays[0].ndim not in (count, int("=" in config.axes)):
            has = f"examples of shape {arrays[0].shape}" if arrays else "images, which need none"
            raise CapsjaxError(f"data.axes is {config.axes}, but {source.name} has {has}.")
        return config.axes
    are_pixels = config.values == "pixels" or all(map(has_8_bits, arrays))
    for shape in (array.shape for array in arrays):
        if len(shape) == 3 and shape[0] in (1, 3) and shape[1] == shape[2] > 4:
            return _FIRST  # as PyTorch has them
        is_file = source.are_files and len(shape) == 3
        if readings := _OF_A_FILE if is_file else _readings(shape, are_pixels):
            keys = {meaning: {"axes": axes} for meaning, axes in readings.items()}
            raise Unclear(
                f"{source.name} has examples of shape {shape}, whose axes are unclear.", keys
            )
    return ""


def _saved_array(file: str, is_wanted: Callable[[tuple[int, ...]], object]) -> list[np.ndarray]:
    """A file's array, if the file does not say what its axes are, and its shape `is_wanted`."""
    if (kind := kind_of(file)) != "tiff":
        return [array] if kind == "npy" and is_wanted((array := np.load(file)).shape) else []
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        return [x.asarray() for x in tiff.series[:1] if is_saved_array(x) and is_wanted(x.shape)]


def _is_unclear(shape: tuple[int, ...]) -> bool:
    """Of a file's array. With three axes, it is clear if two are equal or the last is short."""
    if len(shape) != 3:
        return len(shape) < 3
    is_signal = shape[0] == 1 and shape[2] <= FEW_BANDS
    is_last = is_signal or shape[0] == shape[1] or shape[2] <= max(4, min(FEW_BANDS, *shape[:2]))
    return not (is_last or has_channels_first(shape))


def _readings(shape: tuple[int, ...], are_pixels: bool) -> dict[str, str]:
    """The plausible axis orders by description. Empty if only the usual order is likely."""
    if len(shape) == 1 and are_pixels:
        grey, colour = (
            f"height={x},width={x}" for x in (math.isqrt(shape[0] // n) for n in (1, 3))
        )
        if math.isqrt(shape[0]) ** 2 == shape[0]:
            return {"grey images": grey, "signals": "length"}
        if 3 * math.isqrt(shape[0] // 3) ** 2 == shape[0]:
            colours = {
                "colours by pixel": f"{colour},channels=3",
                "by plane": f"channels=3,{colour}",
            }
            return colours | {"signals": "length"}
    if len(shape) == 2 and shape[0] != shape[1] and not (are_pixels and min(shape) > 1):
        return {
            f"signals of length {shape[0]}": "length,channels",
            f"signals of length {shape[1]}": "channels,length",
            "grey images": "height,width",
        }
    if len(shape) == 3 and shape[2] not in (1, 3, 4):
        first, second, third = shape
        is_signal = first == 1 and (
            third < 4 or second == 1 or (second >= 2 * third and not are_pixels)
        )
        may_lead = first in (1, 3, 4) or first < min(second, third) or second == third
        if may_lead and not is_signal:
            if first == second == third:
                return {"volumes": "depth,height,width", "channels last": _LAST}
            return {"channels first": _FIRST, "signals" if first == 1 else "channels last": _LAST}
    return {}
