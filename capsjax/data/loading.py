"""From a config's source to a dataset."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from capsjax.config.schema import DataConfig
from capsjax.data.classes import Labels, check_classes, check_meanings, match_classes
from capsjax.data.dataset import Dataset, SourceSplits, Split
from capsjax.data.images.finding import (
    absolute,
    exists,
    missing,
)
from capsjax.data.images.formats import OTHER_PILLOW, NotPixels, PictureFormat, Resizing, check_crop
from capsjax.data.named import names as named
from capsjax.data.sources.arrays import from_arrays
from capsjax.data.sources.csv_columns import MissingColumn
from capsjax.data.sources.kinds import TABLE_ENDINGS, TABLE_KEYS, find_source, read_path
from capsjax.data.sources.listings import Listing, from_listing
from capsjax.data.sources.npz import from_npz
from capsjax.data.splitting import fold_of, hold_out, warn_of_divided_groups
from capsjax.errors import CapsjaxError

logger = logging.getLogger(__name__)

MEMORY_LIMIT = 256 * 2**20  # bytes of pixels; more than this are streamed from the cache


def load_dataset(config: DataConfig, arrays: Any = None) -> Dataset:
    """Loads `config.source`, a dataset's name or a path, or else the arrays.

    Args:
        config: The source, the image size and the share of validation data.
        arrays: `(images, labels)`, or a dict of such pairs under "train", "validation", "test".
    """
    source = _read(config, arrays)
    if not _is_named(config, arrays):
        are_folders = bool(source.splits["train"].paths) and absolute(config.source).is_dir()
        check_meanings(source.class_names, _name(config, arrays), are_folders=are_folders)
    return _divided(source, config, arrays)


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
        _warn(source)  # as broken pictures may be why a class is empty
        raise
    _warn(source)
    source.hashes = dict(source.hashes)  # now, since a streamed array's values may yet prove raw
    return source


def _divided(source: SourceSplits, config: DataConfig, arrays: Any) -> Dataset:
    name, splits, hashes = _name(config, arrays), dict(source.splits), dict(source.hashes)

    def move(held: np.ndarray, to: str) -> None:
        train, train_hashes = splits["train"], hashes["train"]
        if to == "test" or not config.folds:
            warn_of_divided_groups(train, held, source.group_hints)
        for part, chosen in ((to, held), ("train", ~held)):
            splits[part], hashes[part] = train.take(np.flatnonzero(chosen)), train_hashes[chosen]

    if arrays is None and "validation" in splits and "test" not in splits:
        logger.info("%s has no test split, so its validation split is scored as one.", name)
        splits["test"], hashes["test"] = splits.pop("validation"), hashes.pop("validation")
    if config.folds:
        if "test" in splits:
            logger.info("A fold of the training split is scored in place of the test split.")
        train, fold = splits["train"], config.fold or 0
        move(fold_of(train.labels, train.groups, hashes["train"], config.folds, fold), "test")
        labels = {part: split.labels for part, split in splits.items()}
        if len(absent := np.setdiff1d(labels["test"], labels["train"])):
            raise CapsjaxError(
                f"All of the class {source.class_names[absent[0]]!r} falls in fold {fold}: "
                "cross-validation needs two pictures, and two groups, of each class."
            )
    if "validation" not in splits and config.validation_fraction:
        train = splits["train"]
        held = hold_out(train.labels, train.groups, hashes["train"], config.validation_fraction)
        if held.any():
            move(held, "validation")
        else:
            logger.warning("There are too few pictures or groups to set any aside for validation.")

    _account(name, splits, source)
    _warn_of_copies(splits, hashes)
    splits = _in_memory_if_small(splits)
    return Dataset(
        splits["train"],
        splits.get("validation"),
        splits.get("test"),
        source.class_names,
        _fingerprint(splits, hashes, source.class_names),
        source.picture_format,
    )


def reload_dataset(config: DataConfig, arrays: Any, fingerprint: str) -> Dataset | None:
    """The dataset of a run, or None if the source no longer gives that fingerprint."""
    for order in ("", OTHER_PILLOW):
        if order:
            logger.info("The pixels are not the run's. Checking whether its Pillow is the cause.")
        source = _read(replace(config, interpolation=config.interpolation + order), arrays)
        # Earlier releases took a picture with odd metadata for broken.
        for left_out in ((), source.odd_metadata) if source.odd_metadata else ((),):
            dataset = _divided(_without(source, set(left_out)), config, arrays)
            if dataset.fingerprint == fingerprint:
                return dataset
    return None


def _without(source: SourceSplits, files: set[str]) -> SourceSplits:
    if not files:
        return source
    splits = {
        name: split.take(np.flatnonzero([path not in files for path in split.paths or ()]))
        for name, split in source.splits.items()
    }
    return replace(source, splits=splits)


def load_labelled(
    path: str | Path,
    picture_format: PictureFormat,
    class_names: Sequence[str],
    config: DataConfig | None = None,
) -> Split:
    """A labelled folder, CSV or .npz file, as a trained run reads pictures and numbers classes.

    Of a source with several splits this is the test split, or failing that the validation split.
    A table is read with the headings and the encoding that `config` names, where it has them.
    """
    path = absolute(path)
    if not exists(path):
        raise missing(path, "The labelled data")
    aliases = named.aliases(class_names)

    def match(names: Sequence[str]) -> Labels:
        return match_classes([aliases.get(name, name) for name in names], class_names)

    found = _find_labelled(path, picture_format, config or DataConfig())
    known = {}
    loaded = found if isinstance(found, Listing) else from_npz(found, picture_format)
    name = next(name for name in ("test", "validation", "train") if name in loaded.splits)
    if len(loaded.splits) > 1:
        logger.info("Using the %s split of %s.", name, path)
    if isinstance(loaded, Listing):
        used = sorted({entry.label for entry in loaded.splits[name]})
        known = dict(zip(used, match(used), strict=True))  # before the long part
        only = replace(loaded, splits={name: loaded.splits[name]})
        loaded = from_listing(only, picture_format)
    _warn(loaded)
    if name not in loaded.splits:
        raise CapsjaxError(f"None of the pictures in {path} can be read.")
    split = loaded.splits[name]
    used, inverse = np.unique(split.labels, return_inverse=True)
    names = [loaded.class_names[label] for label in used]
    matched = np.array([known[x] for x in names], np.int32) if known else match(names)
    split = replace(split, labels=matched[inverse])
    _account(path, {"labelled": split}, loaded)
    return _in_memory_if_small({name: split})[name]


def _find_labelled(path: Path, to: PictureFormat, config: DataConfig) -> Listing | list[Path]:
    """With a run's own headings, where the table has them. Its pictures lie beside or below it."""
    own = replace(config, group_column="", image_dir="")
    if own.encoding and path.is_file() and _is_utf_8(path):
        own = replace(own, encoding="")
    try:
        return find_source(path, own, raw=to.is_raw)
    except MissingColumn as error:
        logger.warning("%s Looking for the usual headings.", error)
        return find_source(path, replace(own, path_column="", label_column=""), raw=to.is_raw)


def _is_utf_8(path: Path) -> bool:
    return "\ufffd" not in path.read_bytes().decode(errors="replace")


def _warn(loaded: SourceSplits) -> None:
    for warning in loaded.warnings:
        logger.warning("%s", warning)


def _account(source: object, splits: dict[str, Split], loaded: SourceSplits) -> None:
    order = ("train", "validation", "test", "labelled")
    counts = {name: len(splits[name]) for name in order if name in splits}
    if loaded.left_out:
        counts["left out"] = loaded.left_out
    logger.info(
        "%s pictures in %s: %s; %d classes, %dx%dx%d%s.",
        f"{sum(counts.values()):,}",
        source,
        ", ".join(f"{count:,} {name}" for name, count in counts.items()),
        len(loaded.class_names),
        *loaded.picture_format.shape,
        " raw values" * loaded.picture_format.is_raw,
    )


def _warn_of_copies(splits: dict[str, Split], hashes: dict[str, np.ndarray]) -> None:
    for name, split in splits.items():
        copies = np.flatnonzero(np.isin(hashes[name], hashes["train"])) if name != "train" else []
        if len(copies):
            logger.warning(
                "%d of the %s pictures also occur in the training split%s.",
                len(copies),
                name,
                f", such as {split.paths[copies[0]]}" if split.paths else "",
            )


def _in_memory_if_small(splits: dict[str, Split]) -> dict[str, Split]:
    if sum(prod(x.images.shape) * x.images.dtype.itemsize for x in splits.values()) > MEMORY_LIMIT:
        return splits
    return {name: replace(split, images=split.images[:]) for name, split in splits.items()}


def _fingerprint(
    splits: dict[str, Split], hashes: dict[str, np.ndarray], class_names: tuple[str, ...]
) -> str:
    total = hashlib.sha256(ascii(class_names).encode())
    for name, split in sorted(splits.items()):
        total.update(f"{name}{split.images.shape}".encode())
        total.update(hashes[name].tobytes() + split.labels.astype("<i4").tobytes())
    return total.hexdigest()[:32]
