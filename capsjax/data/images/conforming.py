"""Arrays and Pillow images of any shape and type, brought to a format."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from capsjax.data.images.doubts import Doubts
from capsjax.data.images.formats import (
    FormatRequest,
    NotPixels,
    PictureFormat,
    Resizing,
    choose_format,
)
from capsjax.data.images.portable import conform_array, upright, values_of
from capsjax.data.images.stacks import Images, chunk_length
from capsjax.data.images.values import conform, conform_raw, to_bytes, to_floats
from capsjax.errors import CapsjaxError

_DEPTHS = (1, 3, 4)
_SHAPES = "(height, width) or (height, width, channels)"


def picture_shape(shape: tuple[int, ...], what: str, wanted: FormatRequest) -> tuple[int, int, int]:
    """The (height, width, channels) of one picture of this shape. One axis is a signal."""
    if not 1 <= len(shape) <= 3 or 0 in shape:
        raise CapsjaxError(f"{what} has pictures of shape {tuple(shape)}, not {_SHAPES}.")
    height, width, depth = (1, shape[0], 1) if len(shape) == 1 else (*shape, 1)[:3]
    is_pixels = len(shape) > 1 and depth in _DEPTHS
    is_guess = isinstance(wanted, Resizing) and wanted.is_guess
    if is_pixels or (wanted.is_raw and not is_guess):
        return (height, width, depth)
    reason = f"{what} has pictures of shape {tuple(shape)}"
    is_signal = height == 1 and width > depth
    may_lead = height in (1, 3, 4) or height < min(width, depth) or height != width == depth
    if len(shape) == 3 and may_lead and not is_signal:
        raise CapsjaxError(
            f"{reason}, which may have their channels first. Move the channels to the last axis "
            "or, if they are there, set data.values=raw."
        )
    if not wanted.is_raw:
        raise NotPixels(
            f"{what} holds examples of shape {tuple(shape)}, which are not grey or colour pictures"
        )
    return (height, width, depth)


def array_format(wanted: FormatRequest, shapes: list[tuple[int, int, int]]) -> PictureFormat:
    """As `choose_format`, but arrays of one size keep it, however large: somebody chose it."""
    if isinstance(wanted, Resizing) and len({shape[:2] for shape in shapes}) == 1:
        wanted = wanted._replace(size=wanted.size or shapes[0][:2])
    return choose_format(wanted, shapes)


def shape_warnings(shape: tuple[int, ...], dtype: np.dtype, what: str) -> list[str]:
    """Of arrays whose axes are more likely meant in another way than they are read."""
    if len(shape) == 1 and dtype == np.uint8 and math.isqrt(shape[0]) ** 2 == shape[0]:
        return [f"{what} is read as signals. If its rows are flattened pictures, reshape them."]
    if len(shape) == 3 and shape[0] == 1 and max(_DEPTHS) < shape[2] < shape[1] < 2 * shape[2]:
        return [
            f"{what} is read as signals of {shape[2]} channels. If it holds grey pictures, drop "
            "their axis of length 1."
        ]
    if len(shape) == 2 and shape[0] > 1 and min(shape) <= min(16, max(shape) / 8):
        return [
            f"{what} is read as grey pictures of {shape[0]}x{shape[1]}. If it holds signals, give "
            "each the axes [1, length, channels], and set data.values=raw."
        ]
    return []


def conform_batch(
    images: np.ndarray, picture_format: PictureFormat, what: str, doubts: Doubts | None = None
) -> Images:
    """A stack of pictures of any size and type, in the format."""
    shape = picture_shape(images.shape[1:], what, picture_format)
    images = images.reshape(len(images), *shape)
    if shape == picture_format.shape and picture_format.is_raw:
        result = to_floats(images, what)
    elif shape == picture_format.shape and images.dtype == np.uint8:
        result = images
    else:
        result = np.empty((len(images), *picture_format.shape), picture_format.dtype)
        step = chunk_length(shape)
        for start in range(0, len(images), step):
            chunk = images[start : start + step]
            result[start : start + step] = _conform_chunk(chunk, picture_format, what)
    if doubts and len(images):
        doubts.note_size(*shape[:2], len(images))
        if not picture_format.is_raw:
            doubts.note_arrays(what, images[:: -(-len(images) // chunk_length(shape))])
    return result


def _conform_chunk(chunk: np.ndarray, picture_format: PictureFormat, what: str) -> Any:
    if picture_format.is_raw:
        return [conform_raw(values, picture_format, what) for values in chunk]
    chunk = to_bytes(chunk, what)
    if chunk.shape[1:] == picture_format.shape:
        return chunk
    return [conform_array(pixels, picture_format) for pixels in chunk]


def as_pictures(images: Any, picture_format: PictureFormat) -> Images:
    """Arrays or Pillow images as one array in the format.

    Takes a stack, a list whose sizes may differ, or one picture, with channels last. Pixels are
    uint8 or floats in 0 to 1. An array with three axes is one picture if the last has 1, 3 or 4,
    or for raw values the format's channels.
    """
    if isinstance(images, Image.Image | str | Path):
        images = [images]
    if isinstance(images, list | tuple):
        return conform_list(images, picture_format, "The array")
    return conform_batch(_stack(np.asarray(images), picture_format), picture_format, "The array")


def _stack(array: np.ndarray, picture_format: PictureFormat) -> np.ndarray:
    channels = picture_format.channels
    if picture_format.is_signal:  # whose axis of length 1 may be left out
        if array.ndim >= 2 and array.shape[-1] == channels:
            return array if array.ndim > 3 else array.reshape(-1, 1, *array.shape[-2:])
        return np.atleast_2d(array)
    depths = (channels,) if picture_format.is_raw else _DEPTHS
    return (
        array[None] if array.ndim < 3 or (array.ndim == 3 and array.shape[2] in depths) else array
    )


def conform_list(
    images: Sequence[Any], picture_format: PictureFormat, what: str, doubts: Doubts | None = None
) -> Images:
    result = np.empty((len(images), *picture_format.shape), picture_format.dtype)
    for index, image in enumerate(images):
        if isinstance(image, Image.Image) and not picture_format.is_raw:
            is_deep, image = image.mode[0] in "IF", upright(image)
            result[index] = conform(image, picture_format)
            if doubts:
                doubts.note_size(image.height, image.width)
                doubts.note_file(what, image, is_deep, result[index])
            continue
        array = as_array(image)
        if (
            picture_format.is_signal
            and array.ndim == 2
            and array.shape[1] == picture_format.channels
        ):
            array = array[None]
        result[index] = conform_batch(array[None], picture_format, what, doubts)[0]
    return result


def as_array(image: Any) -> np.ndarray:
    if isinstance(image, str | Path):
        raise CapsjaxError(f"Expected an array or a Pillow image, not the path {image}.")
    return values_of(image) if isinstance(image, Image.Image) else np.asarray(image)
