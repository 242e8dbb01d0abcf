"""Images and labels that the caller already holds in memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from capsjax.data.classes import array_labels, ordered, positions
from capsjax.data.dataset import SPLIT_NAMES, SourceSplits, Split
from capsjax.data.images.conforming import (
    array_format,
    as_array,
    conform_batch,
    conform_list,
    picture_shape,
    shape_warnings,
)
from capsjax.data.images.decoding import shape_of
from capsjax.data.images.doubts import Doubts
from capsjax.data.images.formats import FormatRequest, PictureFormat
from capsjax.data.images.stacks import ImageStack, StreamedImages
from capsjax.errors import CapsjaxError, unknown


def from_arrays(arrays: Any, wanted: FormatRequest) -> SourceSplits:
    """The splits for `(images, labels)`, or for a dict of such pairs by split."""
    stacks, names, classes = {}, {}, []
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
        names[split], used = array_labels(labels, len(images), f"The {split} data")
        classes += used
        if len(images):
            stacks[split] = images
    if "train" not in stacks:
        raise CapsjaxError("There are no training pictures in the arrays.")

    picture_format = array_format(wanted, _shapes(stacks["train"], "The train data", wanted))
    doubts = Doubts(wanted, picture_format)
    class_names = ordered(classes)
    splits = {
        split: Split(
            _conformed(images, picture_format, f"The {split} data", doubts),
            positions(names[split], class_names),
        )
        for split, images in stacks.items()
    }
    first = as_array(stacks["train"][0])
    warnings = [*doubts.warnings(), *shape_warnings(first.shape, first.dtype, "The train data")]
    return SourceSplits(splits, class_names, picture_format, warnings)


def _shapes(images: Any, what: str, wanted: FormatRequest) -> list[tuple[int, int, int]]:
    if isinstance(images, np.ndarray | StreamedImages):
        return [picture_shape(images.shape[1:], what, wanted)]
    return [
        shape_of(one)
        if isinstance(one, Image.Image) and not wanted.is_raw
        else picture_shape(as_array(one).shape, what, wanted)
        for one in images
    ]


def _conformed(images: Any, picture_format: PictureFormat, what: str, doubts: Doubts) -> ImageStack:
    if isinstance(images, np.memmap | StreamedImages):  # may be larger than memory
        conform_batch(np.asarray(images[:: -(-len(images) // 16)]), picture_format, what, doubts)
        return StreamedImages(
            lambda rows: conform_batch(np.asarray(images[rows]), picture_format, what),
            np.arange(len(images)),
            picture_format.shape,
            picture_format.dtype,
        )
    if isinstance(images, np.ndarray):
        return conform_batch(images, picture_format, what, doubts)
    return conform_list(images, picture_format, what, doubts)
