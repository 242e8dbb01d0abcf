"""The data of a fine-tuned run, read so that the earlier run's weights still fit it."""

import dataclasses
import itertools
import logging
from pathlib import Path
from typing import Any

from capsjax.data import Dataset, PictureFormat, Preprocessing
from capsjax.data.loading import dataset_of, read_splits, resizing_of
from capsjax.data.seen import Seen
from capsjax.data.segmentation.formats import CaseFormat
from capsjax.data.source import Request
from capsjax.runs.examples import examples_of
from capsjax.runs.record import Record

logger = logging.getLogger(__name__)


def dataset_after(folder: Path, config: Request, arrays: Any) -> tuple[Dataset, Seen]:
    """The data to fine-tune that run on, and the images that it has been trained on."""
    parent = Record.read(folder)
    known, old = examples_of(folder, parent, config.source, arrays), parent.preprocessing
    source = read_splits(config, arrays, resizing_of(config))
    theirs, ours = ([*itertools.chain(*x.layout)] for x in (parent, source))
    if theirs != ours and sorted(theirs) == sorted(ours):  # the same columns in another order
        config = dataclasses.replace(config, layout=parent.layout)
        source = read_splits(config, arrays, resizing_of(config))
    to, train = source.picture_format, source.splits["train"]
    are_pixels = not any(x.is_raw or isinstance(x, CaseFormat) for x in (to, old.picture_format))
    if are_pixels and to.shape != old.picture_format.shape:
        if not train.paths:  # only their pixels identify these
            before = dataclasses.replace(old.picture_format.unchecked, axes=to.axes)
            train = read_splits(config, arrays, before).splits["train"]
        wanted = _kept_format(to, old, config, known.trained.has_images(train).mean())
        if wanted != to:
            logger.info("As in %s, the images become %dx%dx%d.", folder, *wanted.shape)
            source = read_splits(config, arrays, wanted)
    dataset = dataset_of(source, config, arrays, known.trained, validated=known.validation)
    return dataset, known.trained


def _kept_format(
    to: PictureFormat, old: Preprocessing, config: Request, share: float
) -> PictureFormat:
    """A few odd images in a grown dataset must not change the network. `share` of it is old."""
    height, width, channels = old.picture_format.shape
    if share > 0.1 and not config.image_size and config.crop_size == old.crop_size:
        to = dataclasses.replace(to, height=height, width=width)
    # Three channels' statistics make grey images colour, so such weights take both.
    if (share > 0.5 or to.channels == 1) and len(old.mean) <= channels:
        to = dataclasses.replace(to, channels=channels)
    return to
