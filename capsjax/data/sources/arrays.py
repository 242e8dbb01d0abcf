"""Images and labels that the caller already holds in memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from capsjax.data.classes import label_names, ordered, positions
from capsjax.data.dataset import SPLIT_NAMES, SourceSplits, Split
from capsjax.data.images.decoding import shape_of, upright
from capsjax.data.images.formats import (
    FormatRequest,
    PictureFormat,
    Resizing,
    choose_format,
    conform,
    to_bytes,
)
from capsjax.data.images.stacks import Images, ImageStack, StreamedImages, chunk_length
from capsjax.errors import CapsjaxError, unknown

_DEPTHS = (1, 3, 4)


def picture_shape(shape: tuple[int, ...], what: str) -> tuple[int, int, int]:
    """The (height, width, channels) of one picture of this shape."""
    if len(shape) in (2, 3) and 0 not in shape:
        height, width, depth = (*shape, 1)[:3]
        if depth in _DEPTHS:
            return (height, width, depth)
    first = len(shape) == 3 and shape[0] in _DEPTHS
    raise CapsjaxError(
        f"{what} has pictures of shape {tuple(shape)}, not (height, width) or (height, width, "
        f"channels) with 1, 3 or 4 channels.{' Move the channels to the last axis.' * first}"
    )


def array_format(wanted: FormatRequest, shapes: list[tuple[int, int, int]]) -> PictureFormat:
    """As `choose_format`, but arrays of one size keep it, however large: somebody chose it."""
    if isinstance(wanted, Resizing) and len({shape[:2] for shape in shapes}) == 1:
        wanted = wanted._replace(size=wanted.size or shapes[0][:2])
    return choose_format(wanted, shapes)


def conform_batch(images: np.ndarray, picture_format: PictureFormat, what: str) -> Images:
    """A stack of pictures of any size and type, in the format."""
    shape = picture_shape(images.shape[1:], what)
    images = images.reshape(len(images), *shape)
    if shape == picture_format.shape and images.dtype == np.uint8:
        return images
    result = np.empty((len(images), *picture_format.shape), np.uint8)
    step = chunk_length(shape)
    for start in range(0, len(images), step):
        chunk = to_bytes(images[start : start + step], what)
        if shape != picture_format.shape:
            planes = chunk[..., 0] if shape[2] == 1 else chunk
            chunk = [conform(Image.fromarray(picture), picture_format) for picture in planes]
        result[start : start + step] = chunk
    return result


def as_pictures(images: Any, picture_format: PictureFormat) -> Images:
    """Arrays or Pillow images as one uint8 array in the format.

    Takes a stack, a list whose sizes may differ, or one picture. Arrays are uint8 or floats in 0
    to 1, with channels last. An array with three axes is one picture if the last has 1, 3 or 4.
    """
    what = "The array"
    if isinstance(images, Image.Image | str | Path):
        images = [images]
    if not isinstance(images, list | tuple):
        images = np.asarray(images)
        single = images.ndim < 3 or (images.ndim == 3 and images.shape[2] in _DEPTHS)
        return conform_batch(images[None] if single else images, picture_format, what)
    result = np.empty((len(images), *picture_format.shape), np.uint8)
    for index, image in enumerate(images):
        if isinstance(image, Image.Image):
            result[index] = conform(upright(image), picture_format)
        else:
            result[index] = conform_batch(_array(image)[None], picture_format, what)[0]
    return result


def _array(image: Any) -> np.ndarray:
    if isinstance(image, str | Path):
        raise CapsjaxError(f"Expected an array or a Pillow image, not the path {image}.")
    return np.asarray(image)


def _shapes(images: Any, what: str) -> list[tuple[int, int, int]]:
    if isinstance(images, np.ndarray | StreamedImages):
        return [picture_shape(images.shape[1:], what)]
    return [
        shape_of(one) if isinstance(one, Image.Image) else picture_shape(_array(one).shape, what)
        for one in images
    ]


def _conformed(images: Any, picture_format: PictureFormat, what: str) -> ImageStack:
    if isinstance(images, np.memmap | StreamedImages):  # may be larger than memory
        return StreamedImages(
            lambda rows: conform_batch(np.asarray(images[rows]), picture_format, what),
            np.arange(len(images)),
            picture_format.shape,
        )
    if isinstance(images, np.ndarray):
        return conform_batch(images, picture_format, what)
    return as_pictures(images, picture_format)


def from_arrays(arrays: Any, wanted: FormatRequest) -> SourceSplits:
    """The collection for `(images, labels)`, or for a dict of such pairs by split."""
    stacks, names = {}, {}
    for key, pair in (arrays if isinstance(arrays, Mapping) else {"train": arrays}).items():
        if key not in SPLIT_NAMES:
            raise unknown("split", key, ("train", "validation", "test"))
        split = SPLIT_NAMES[key]
        if pair is None:
            continue
        if split in stacks:
            raise CapsjaxError(f"The arrays name the {split} split twice.")
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise CapsjaxError(f"Give the {split} arrays as a pair, (images, labels).")
        images, labels = pair
        if not isinstance(images, list | tuple | StreamedImages):
            images = np.atleast_1d(np.asanyarray(images))
            images = list(images) if images.dtype == object else images
        names[split] = label_names(labels, len(images), f"The {split} data")
        if len(images):
            stacks[split] = images
    if "train" not in stacks:
        raise CapsjaxError("There are no training pictures in the arrays.")

    picture_format = array_format(wanted, _shapes(stacks["train"], "The train data"))
    class_names = ordered(name for split in names.values() for name in split)
    splits = {
        split: Split(
            _conformed(images, picture_format, f"The {split} data"),
            positions(names[split], class_names),
        )
        for split, images in stacks.items()
    }
    return SourceSplits(splits, class_names, picture_format)
