"""From a config's source to a dataset."""

import functools
import logging
from dataclasses import replace
from typing import Any

import numpy as np

from capsjax.config.schema import DataConfig
from capsjax.data.assembling import assemble, log_warnings
from capsjax.data.classes import check_classes, check_meanings
from capsjax.data.dataset import Dataset, SourceSplits, Split
from capsjax.data.images.finding import absolute, exists
from capsjax.data.images.formats import NotPixels, PictureFormat, Resizing, check_crop
from capsjax.data.images.portable import OTHER_PILLOW
from capsjax.data.labels import as_rows
from capsjax.data.named import names as named
from capsjax.data.seen import Seen
from capsjax.data.sources.arrays import from_arrays
from capsjax.data.sources.kinds import TABLE_ENDINGS, TABLE_KEYS, read_path
from capsjax.errors import CapsjaxError

logger = logging.getLogger(__name__)


def load_dataset(config: DataConfig, arrays: Any = None, *, seen: Seen | None = None) -> Dataset:
    """Loads `config.source`, a dataset's name or a path, or else the arrays.

    Args:
        config: The source, the image size and the share of validation data.
        arrays: `(images, labels)`, or a dict of such pairs under "train", "validation", "test".
        seen: The images that the starting weights were trained on. None of them is held out.
    """
    source = _read(config, arrays)
    if not _is_named(config, arrays):
        are_folders = bool(source.splits["train"].paths) and absolute(config.source).is_dir()
        check_meanings(source.class_names, _name(config, arrays), are_folders=are_folders)
    return _assembled(source, config, arrays, seen, keeps_copies=False)


def _assembled(
    source: SourceSplits, config: DataConfig, arrays: Any, seen: Seen | None, *, keeps_copies: bool
) -> Dataset:
    known = {}
    if seen:
        read = functools.cache(lambda other: _read(_in_format(config, other), arrays).splits)
        for part, split in source.splits.items():
            known[part] = seen.among_any_size(
                split, source.picture_format, lambda other, part=part: read(other)[part]
            )
    return assemble(
        source,
        config,
        _name(config, arrays),
        is_arrays=arrays is not None,
        keeps_copies=keeps_copies or _is_named(config, arrays),
        known=known,
    )


def _in_format(config: DataConfig, to: PictureFormat) -> DataConfig:
    rules = {"resize": to.resize, "interpolation": to.interpolation, "values": to.values}
    return replace(config, image_size=(to.height, to.width), crop_size=None, **rules)


def _name(config: DataConfig, arrays: Any) -> str:
    return "the arrays" if arrays is not None else config.source


def _is_named(config: DataConfig, arrays: Any) -> bool:
    return arrays is None and (config.source in named.NAMES or not exists(absolute(config.source)))


def _read(config: DataConfig, arrays: Any) -> SourceSplits:
    if not _name(config, arrays):
        raise CapsjaxError(f"Set data.source to a path, or to one of {', '.join(named.NAMES)}.")
    keys = [key for key in TABLE_KEYS if getattr(config, key)]
    if keys and not (name := _name(config, arrays)).lower().endswith(TABLE_ENDINGS):
        raise CapsjaxError(f"data.{keys[0]} is for a CSV file, and {name} is none.")
    wanted = Resizing(config.stored_sides, config.interpolation, config.resize, config.values)
    if wanted.size:
        check_crop(config.crop_size, *wanted.size)
    try:
        return _read_as(wanted, config, arrays)
    except NotPixels as error:
        if config.values:
            raise
        logger.info("%s. So the data is read as raw values, standardised by channel.", error.reason)
        return _read_as(wanted._replace(values="raw", is_guess=True), config, arrays)


def _read_as(wanted: Resizing, config: DataConfig, arrays: Any) -> SourceSplits:
    name = _name(config, arrays)
    if is_named := _is_named(config, arrays):
        source = named.load(name, config.raw_dir, wanted)
    elif arrays is not None:
        source = from_arrays(arrays, wanted)
    else:
        source = read_path(absolute(name), wanted, config)
    try:
        if not is_named:
            check_classes(source.class_names, {x: y.labels for x, y in source.splits.items()}, name)
    except CapsjaxError:
        if source.not_pixels:
            raise NotPixels(f"Too few pictures are pixels, such as {source.not_pixels}") from None
        log_warnings(source)  # as broken pictures may be why a class is empty
        raise
    if source.splits["train"].labels.ndim == 2:  # a small split may have one label a picture
        for part, split in source.splits.items():
            rows = as_rows(split.labels, len(source.class_names))
            source.splits[part] = replace(split, labels=rows)
    log_warnings(source)
    source.hashes = dict(source.hashes)  # now, since a streamed array's values may yet prove raw
    return source


def reload_dataset(
    config: DataConfig,
    arrays: Any,
    fingerprint: str,
    picture_format: PictureFormat,
    *,
    seen: Seen | None = None,
    is_format_1: bool = False,
) -> Dataset | None:
    """The dataset of a run, or None if the source no longer gives that fingerprint."""
    source = _read(config, arrays)
    if source.picture_format != picture_format:  # what the config leaves open is the run's own
        config = _in_format(config, picture_format)
        source = _read(config, arrays)
    for order in ("", OTHER_PILLOW):
        if order:
            logger.info("The pixels are not the run's. Checking whether its Pillow is the cause.")
            source = _read(replace(config, interpolation=config.interpolation + order), arrays)
        # The first runs took an image with odd metadata for broken.
        for left_out in ((), source.odd_metadata) if source.odd_metadata and is_format_1 else ((),):
            kept = _without(source, set(left_out))
            dataset = _assembled(kept, config, arrays, seen, keeps_copies=is_format_1)
            if dataset.fingerprint == fingerprint:
                return dataset
    return None


def stated_training_split(config: DataConfig, arrays: Any, picture_format: PictureFormat) -> Split:
    """All that a run could train on, before any of it is held out."""
    return _read(_in_format(config, picture_format), arrays).splits["train"]


def _without(source: SourceSplits, files: set[str]) -> SourceSplits:
    if not files:
        return source
    splits = {
        name: split.take(np.flatnonzero([path not in files for path in split.paths or ()]))
        for name, split in source.splits.items()
    }
    return replace(source, splits=splits)
