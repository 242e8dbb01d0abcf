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
from capsjax.data.classes import Labels, check_classes, match_classes
from capsjax.data.dataset import Dataset, SourceSplits, Split
from capsjax.data.images.finding import (
    PICTURE_ENDINGS,
    absolute,
    entries,
    exists,
    is_folder,
    missing,
    walk,
)
from capsjax.data.images.formats import OTHER_PILLOW, PictureFormat, Resizing, check_crop
from capsjax.data.named import names as named
from capsjax.data.sources.arrays import from_arrays
from capsjax.data.sources.csv_files import list_table
from capsjax.data.sources.folders import check_depth, list_folder
from capsjax.data.sources.listings import Listing, from_listing
from capsjax.data.sources.npz import from_npz
from capsjax.data.splitting import hold_out
from capsjax.errors import CapsjaxError

logger = logging.getLogger(__name__)

MEMORY_LIMIT = 256 * 2**20  # bytes of pixels; more than this are streamed from the cache


def load_dataset(config: DataConfig, arrays: Any = None) -> Dataset:
    """Loads `config.source`, a dataset's name or a path, or else the arrays.

    Args:
        config: The source, the image size and the share of validation data.
        arrays: `(images, labels)`, or a dict of such pairs under "train", "validation", "test".
    """
    resizing = Resizing(config.stored_sides, config.interpolation)
    if resizing.size:
        check_crop(config.crop_size, *resizing.size)
    source = "the arrays" if arrays is not None else config.source
    if not source:
        raise CapsjaxError(f"Set data.source to a path, or to one of {', '.join(named.NAMES)}.")
    if arrays is not None:
        collection = _checked(from_arrays(arrays, resizing), source)
    elif source in named.NAMES or not exists(absolute(source)):
        collection = named.load(source, config.raw_dir, resizing)
        _warn(collection)
    else:
        collection = _checked(_own_files(absolute(source), resizing), source)

    splits, hashes = dict(collection.splits), dict(collection.hashes)
    if arrays is None and "validation" in splits and "test" not in splits:
        logger.info("%s has no test split, so its validation split is scored as one.", source)
        splits["test"], hashes["test"] = splits.pop("validation"), hashes.pop("validation")
    if "validation" not in splits and config.validation_fraction:
        train = splits["train"]
        held = hold_out(train.labels, train.groups, hashes["train"], config.validation_fraction)
        if held.any():
            for name, chosen in (("validation", held), ("train", ~held)):
                splits[name] = train.take(np.flatnonzero(chosen))
                hashes[name] = hashes["train"][chosen]
        else:
            logger.warning("There are too few pictures or groups to set any aside for validation.")

    _account(source, splits, collection)
    _warn_of_copies(splits, hashes)
    splits = _in_memory_if_small(splits)
    return Dataset(
        splits["train"],
        splits.get("validation"),
        splits.get("test"),
        collection.class_names,
        _fingerprint(splits, hashes, collection.class_names),
        collection.picture_format,
    )


def reload_dataset(config: DataConfig, arrays: Any, fingerprint: str) -> Dataset | None:
    """The dataset of a run, or None if the source no longer gives that fingerprint."""
    for order in ("", OTHER_PILLOW):
        if order:
            logger.info("The pixels are not the run's. Checking whether its Pillow is the cause.")
        dataset = load_dataset(replace(config, interpolation=config.interpolation + order), arrays)
        if dataset.fingerprint == fingerprint:
            return dataset
    return None


def load_labelled(
    path: str | Path, picture_format: PictureFormat, class_names: Sequence[str]
) -> Split:
    """A labelled folder, CSV or .npz file, as a trained run reads pictures and numbers classes.

    Of a source with several splits this is the test split, or failing that the validation split.
    """
    path = absolute(path)
    if not exists(path):
        raise missing(path, "The labelled data")
    aliases = named.aliases(class_names)

    def match(names: Sequence[str]) -> Labels:
        return match_classes([aliases.get(name, name) for name in names], class_names)

    found = _find(path)
    collection = found if isinstance(found, Listing) else from_npz(found, picture_format)
    name = next(name for name in ("test", "validation", "train") if name in collection.splits)
    if len(collection.splits) > 1:
        logger.info("Using the %s split of %s.", name, path)
    if isinstance(collection, Listing):
        match(sorted({entry.label for entry in collection.splits[name]}))  # before the long part
        only = replace(collection, splits={name: collection.splits[name]})
        collection = from_listing(only, picture_format)
    _warn(collection)
    if name not in collection.splits:
        raise CapsjaxError(f"None of the pictures in {path} can be read.")
    split = collection.splits[name]
    used, inverse = np.unique(split.labels, return_inverse=True)
    matched = match([collection.class_names[label] for label in used])
    split = replace(split, labels=matched[inverse])
    _account(path, {"labelled": split}, collection)
    return _in_memory_if_small({name: split})[name]


def _find(path: Path) -> Listing | list[Path]:
    """The labelled pictures at a path, or its .npz files."""
    if path.is_dir():
        inside = entries(path)
        archives = [Path(entry.path) for entry in inside if entry.name.lower().endswith(".npz")]
        below = (file for entry in inside if is_folder(entry) for file in walk(entry.path))
        if archives and not any(file.lower().endswith(PICTURE_ENDINGS) for file in below):
            return archives
        return list_folder(path)
    ending = path.suffix.lower()
    if ending == ".npz":
        return [path]
    if ending in (".csv", ".tsv", ".txt"):
        return list_table(path)
    if ending in (".zip", ".tar", ".tgz", ".gz", ".7z", ".rar"):
        mend = "Unpack it, and give the folder."
    elif ending in (".xlsx", ".xls", ".ods", ".numbers"):
        mend = "Save the sheet as CSV UTF-8."
    else:
        mend = "It is one picture." if ending in PICTURE_ENDINGS else ""
    raise CapsjaxError(
        f"{path} is not a folder of class folders, a CSV file or an .npz file. {mend}".strip()
    )


def _own_files(path: Path, resizing: Resizing) -> SourceSplits:
    found = _find(path)
    if not isinstance(found, Listing):
        return from_npz(found, resizing)
    if path.is_dir():
        check_depth(path)
    labels = {name: found.labels(listed) for name, listed in found.splits.items()}
    check_classes(found.class_names, labels, path)  # before the long part
    return from_listing(found, resizing)


def _checked(collection: SourceSplits, source: str) -> SourceSplits:
    _warn(collection)  # first, as broken pictures may be why a class is empty
    labels = {name: split.labels for name, split in collection.splits.items()}
    check_classes(collection.class_names, labels, source)
    return collection


def _warn(collection: SourceSplits) -> None:
    for warning in collection.warnings:
        logger.warning("%s", warning)


def _account(source: object, splits: dict[str, Split], collection: SourceSplits) -> None:
    order = ("train", "validation", "test", "labelled")
    counts = {name: len(splits[name]) for name in order if name in splits}
    if collection.left_out:
        counts["left out"] = collection.left_out
    logger.info(
        "%s pictures in %s: %s; %d classes, %dx%dx%d.",
        f"{sum(counts.values()):,}",
        source,
        ", ".join(f"{count:,} {name}" for name, count in counts.items()),
        len(collection.class_names),
        *collection.picture_format.shape,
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
    if sum(prod(split.images.shape) for split in splits.values()) > MEMORY_LIMIT:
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
