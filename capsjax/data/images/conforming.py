"""Converts arrays and Pillow images of any shape and type to a `PictureFormat`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from capsjax.data.images.formats import Form, PictureFormat
from capsjax.data.images.portable import (
    arranged,
    check_numbers,
    conform,
    decoded,
    has_band,
    is_one_example,
    to_bytes,
    to_floats,
)
from capsjax.data.images.stacks import Images, chunks
from capsjax.errors import CapsjaxError


@contextmanager
def naming(what: object) -> Iterator[None]:
    try:
        yield
    except (ValueError, UnidentifiedImageError) as error:
        raise CapsjaxError(f"{what}: {error}") from None


def conform_batch(images: np.ndarray, to: PictureFormat, what: str) -> Images:
    """Converts a stack of images of any size and type to the format `to`."""
    with naming(what):
        images = arranged(images, to)
        check_numbers(images, to)
        if images.shape[1:] == to.shape and images.dtype == to.dtype == np.uint8:
            return images
        result, start = np.empty((len(images), *to.shape), to.dtype), 0
        for chunk in chunks(images):
            if to.is_raw or chunk.shape[3] in (1, 3, 4):  # otherwise, `conform` names the fault
                chunk = to_floats(chunk) if to.is_raw else to_bytes(chunk, to.is_8_bit)
            fits = chunk.shape[1:] == to.shape
            result[start : start + len(chunk)] = chunk if fits else [conform(x, to) for x in chunk]
            start += len(chunk)
        return result


def as_pictures(images: Any, picture_format: PictureFormat) -> Images:
    """Converts arrays or Pillow images to one array in `picture_format`.

    Takes a stack, a list of images whose sizes may differ, or one image. Pixels are uint8, or
    floats from 0 to 1. An array with three axes is one image if its last axis has length 1, 3 or 4
    or, for raw values, the format's channel count.
    """
    to = picture_format
    if isinstance(images, list) and images and all(isinstance(x, list | Number) for x in images):
        with suppress(ValueError):  # lists of several sizes are one image each
            images = np.array(images)
    if not isinstance(images, list | tuple | Image.Image | str | Path):
        images = np.asanyarray(images)
        stack = images[None] if is_one_example(images.shape, to) else images
        return conform_batch(stack, to, "The array")
    images = images if isinstance(images, list | tuple) else [images]
    if paths := [x for x in images if isinstance(x, str | Path)]:
        raise CapsjaxError(f"Expected an array or a Pillow image, not the path {paths[0]}.")
    with naming("The array"):
        conformed = [conform(decoded(x, to), to) for x in images]
    return np.array(conformed, to.dtype).reshape(-1, *to.shape)


def form_of(image: Image.Image | np.ndarray) -> Form:
    """The `Form` of an image from `decoded`, or of a stack of arrays."""
    if isinstance(image, np.ndarray):
        height, width, channels = image.shape[-3:]
        is_opaque = channels != 4 or bool((image[..., 3] == _white(image)).all())
        is_pixels = height > 1 and channels in (1, 3, 4) and is_opaque and has_8_bits(image)
        wider = "float" if image.dtype.kind == "f" else "integer"
        return Form(height, width, channels, "8-bit" if image.itemsize == 1 else wider, is_pixels)
    channels, is_band = len(image.getbands()), False
    if palette := image.mode[0] == "P" and image.getpalette():
        channels = 1 if palette[0::3] == palette[1::3] == palette[2::3] else 3
    elif image.mode in ("RGBA", "LA"):
        is_band = has_band(image)
    numbers = {"I": "integer", "F": "float"}.get(image.mode[0], "8-bit")
    is_pixels = numbers == "8-bit" and not is_band
    return Form(image.height, image.width, channels, numbers, is_pixels, is_band)


def has_8_bits(values: np.ndarray) -> bool:
    """Whether `to_bytes` loses nothing, as for pixels that were divided by 255."""
    if values.dtype == np.uint8:
        return True
    try:
        again = to_bytes(values) * np.float32(_white(values) / 255)
    except (ValueError, TypeError):
        return False
    return np.allclose(again, values, 1e-3 if values.dtype == np.float16 else 1e-6, 0)


def _white(values: np.ndarray) -> int:
    return 1 if values.dtype.kind in "fb" else 65535 if values.dtype.str[1:] == "u2" else 255
