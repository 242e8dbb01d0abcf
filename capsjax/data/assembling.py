"""Turns a source's splits into a run's training, validation and test splits."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from capsjax.config.schema import NONE, OWN, RECONSTRUCTION, REGRESSION, SEGMENTATION, DataConfig
from capsjax.data.dataset import GROUP_HASH, MASK_HASH, Dataset, SourceSplits, Split
from capsjax.data.groups import PER_SPLIT, with_copies
from capsjax.data.labels import class_counts, strata
from capsjax.data.questions import Unclear
from capsjax.data.splitting import fold_of, hold_out, hold_out_unseen
from capsjax.data.viewpoints import with_new_views
from capsjax.errors import CapsjaxError, first_few

logger = logging.getLogger(__name__)

MEMORY_LIMIT = 256 * 2**20  # bytes of pixels; more than this are streamed from the cache
_FEW_COPIES, _COPIES_SHARE = 2, 0.05
_NO_HASHES = np.empty(0, np.uint64)


class Drawn(NamedTuple):
    """The hashes of a run's training and test images."""

    train: np.ndarray
    test: np.ndarray


def assemble(
    source: SourceSplits,
    config: DataConfig,
    name: str,
    *,
    is_arrays: bool,
    as_stated: bool,
    known: Mapping[str, Bool[np.ndarray, " count"]],
    validated: np.ndarray,
    drawn: Drawn | None = None,
) -> Dataset:
    """Draws any missing splits, logs their sizes, and computes the dataset's fingerprint.

    Args:
        source: the splits as the data provides them.
        config: the folds, and the share of validation data.
        name: the source's name, for messages.
        is_arrays: whether the caller passed the splits, so that validation never becomes test.
        as_stated: whether to keep images that appear in several splits, as official splits do.
        known: in each split, the images that the starting weights were trained on.
        validated: the hashes of the images that they were validated on.
        drawn: a stored run's splits, to take in place of a new draw.
    """
    splits = {part: split.hashed().with_rows() for part, split in source.splits.items()}
    inherited = np.concatenate([_NO_HASHES, *(splits[x].hashes[known[x]] for x in known)])
    learned = _learned(source, config)
    if not is_arrays and "validation" in splits and "test" not in splits:
        logger.info("%s has no test split, so its validation split is scored as one.", name)
        splits["test"] = splits.pop("validation")
    if config.folds and splits.pop("test", None):
        logger.info("A fold of the training split is scored in place of the test split.")
    if not as_stated:
        if drawn is None and config.group_column != PER_SPLIT:
            _check_groups(splits, name, config)
        if drawn is None and source.has_classes:
            check_copies(splits["train"], name)
        _leave_out(splits, "train", _hashes(splits, "test"), "are also in the test split")
        _check_trained(splits, source, "is also in the test split. Give each its own images.")
        train = splits["train"]
        splits["train"] = replace(train, groups=with_copies(train.groups, train.hashes))
    if config.folds:
        train, fold = splits["train"], config.fold or 0
        if drawn is None:
            held = fold_of(_strata(train, source), train.groups, train.hashes, config.folds, fold)
            groups = train.hashes if train.groups is None else train.groups
            held &= ~np.isin(groups, groups[np.isin(train.hashes, validated)])  # never tested on
        else:
            held = np.isin(train.hashes, drawn.test)
        _move(splits, held, "test")
        needs = "cross-validation needs two images, and two groups, of each class"
        _check_trained(splits, source, f"falls in fold {fold}: {needs}.")
    if "validation" not in splits and drawn is not None:
        if (held := ~np.isin(splits["train"].hashes, drawn.train)).any():
            _move(splits, held, "validation")
    elif "validation" not in splits and config.validation_fraction:
        labels = _strata(splits["train"], source)
        fraction: Any = config.validation_fraction
        if source.task == SEGMENTATION:  # Dice needs a held-out case of each class
            fraction = np.maximum(fraction, 1 / np.bincount(labels).clip(1))
        held = _drawn(splits["train"], labels, fraction, inherited, validated, as_stated)
        # Validation data of one class would choose the checkpoint that always predicts it.
        are_exclusive = source.has_classes and splits["train"].labels.ndim == 1
        is_lopsided = are_exclusive and len({*labels[held]}) < 2 <= len({*labels})
        if held.any() and not (len(inherited) and is_lopsided):
            _move(splits, held, "validation")
        else:
            others = f", apart from those which {learned}" * bool(len(inherited))
            logger.warning("There are too few images or groups for validation%s.", others)

    for part in ("validation", "test"):
        _leave_out(splits, part, inherited, learned)
    _leave_out(splits, "test", validated, "chose the starting weights")
    for part in () if as_stated else ("train", "test"):
        _leave_out(splits, "validation", _hashes(splits, part), f"are also in the {part} split")
    if config.folds and not splits.get("test"):
        raise CapsjaxError(
            f"Every image of fold {config.fold or 0} is one which {learned}, "
            "or which chose them, so there is nothing to score."
        )
    log_counts(name, splits, source)
    for part in ("validation", "test") if as_stated else ():
        if copies := np.isin(_hashes(splits, part), splits["train"].hashes).sum():
            logger.info("As published, %d %s images are also in the training split.", copies, part)
    if "test" in splits:
        splits["test"] = with_new_views(splits["test"], splits["train"])
    splits = in_memory_if_small(splits)
    fingerprint = _fingerprint(splits, source.class_names)
    train, validation, test = splits["train"], splits.get("validation"), splits.get("test")
    about = (source.class_names, fingerprint, source.picture_format, source.task)
    return Dataset(train, validation, test, *about, source.label_column, source.layout)


def _learned(source: SourceSplits, config: DataConfig) -> str:
    """Words for the images that fine-tuning cannot hold out."""
    if GROUP_HASH not in source.splits["train"].attributes:
        return "the starting weights were trained on"
    # per_split would replace the name of the column, and so lose its groups.
    mend = "change them" if config.group_column else f"set data.group_column={PER_SPLIT}"
    return f"the starting weights know by image or by group (if the IDs only recur, {mend})"


def _hashes(splits: dict[str, Split], part: str) -> np.ndarray:
    return splits[part].hashes if part in splits else _NO_HASHES


def _move(splits: dict[str, Split], held: np.ndarray, to: str) -> None:
    splits[to], splits["train"] = (splits["train"].take(np.flatnonzero(x)) for x in (held, ~held))


def _leave_out(splits: dict[str, Split], part: str, others: np.ndarray, reason: str) -> None:
    if (found := np.isin(_hashes(splits, part), others)).any():
        split = splits.pop(part)
        which = f"{found.sum()} of the {len(found)} {part} images"
        logger.warning("Left out %s, which %s%s.", which, reason, _such_as(split, found))
        if not found.all():
            splits[part] = split.take(np.flatnonzero(~found))


def _such_as(split: Split, chosen: np.ndarray) -> str:
    return f", such as {split.paths[int(chosen.argmax())]}" if split.paths else ""


def _drawn(
    train: Split,
    labels: np.ndarray,
    fraction: float,
    inherited: np.ndarray,
    validated: np.ndarray,
    as_stated: bool,
) -> Bool[np.ndarray, " count"]:
    """Which training images become validation data."""
    groups, hashes = train.groups, train.hashes
    held = hold_out(labels, groups, hashes, fraction)
    if len(inherited) or (not as_stated and np.isin(hashes[held], hashes[~held]).any()):
        groups = hashes if groups is None else groups
        is_seen, was_held = np.isin(hashes, inherited), np.isin(hashes, validated)
        held = hold_out_unseen(labels, groups, fraction, is_seen, was_held)
    return held


def _check_trained(splits: dict[str, Split], source: SourceSplits, cause: str) -> None:
    """Refuses a training split that has lost a class."""
    if not source.has_classes and not splits.get("train"):
        raise CapsjaxError(f"All of the training data {cause}")
    stated = source.splits["train"]
    if source.task == SEGMENTATION or (source.has_classes and not stated.is_lazy):
        kept = splits["train"].labels if "train" in splits else stated.labels[:0]
        before, now = (class_counts(x, len(source.class_names)) for x in (stated.labels, kept))
        if len(lost := np.flatnonzero((before > 0) & (now == 0))):
            raise CapsjaxError(f"All of the class {source.class_names[lost[0]]!r} {cause}")


def _strata(split: Split, source: SourceSplits) -> np.ndarray:
    """Each example's stratum. All are 0 if there are no classes, or the labels are lazy."""
    if source.task == SEGMENTATION:
        return strata((split.labels[:, 1:] > 0).astype(np.int32))
    are_known = source.has_classes and isinstance(split.labels, np.ndarray)
    return strata(split.labels) if are_known else np.zeros(len(split), int)


def _check_groups(splits: dict[str, Split], name: str, config: DataConfig) -> None:
    trained, regardless = splits["train"].groups, NONE if config.group_column else PER_SPLIT
    for part, split in splits.items():
        if part == "train" or trained is None or split.groups is None:
            continue
        if (shared := np.isin(split.groups, trained)).any():
            raise Unclear(
                f"{shared.sum():,} {part} images of {name}{_such_as(split, shared)} seem "
                "to be of a patient or group that is also trained on, which flatters the scores.",
                {
                    "new splits of whole groups": {"split_column": NONE},
                    "these splits regardless": {"group_column": regardless},
                },
            )


def check_copies(split: Split, name: object) -> None:
    """Refuses files of one label each if many are in several classes. A few are label noise."""
    if not split.paths or split.labels.ndim != 1:
        return
    hashes = split.hashed().hashes
    pairs = np.unique(np.stack([hashes, split.labels.astype(np.uint64)], 1), axis=0)
    images, counts = np.unique(pairs[:, 0], return_counts=True)
    if len(torn := images[counts > 1]) > max(_FEW_COPIES, _COPIES_SHARE * len(images)):
        raise CapsjaxError(
            f"{len(torn):,} images of {name} have copies in several classes"
            f"{_such_as(split, np.isin(hashes, torn))}. Keep each in one class or, if an image has "
            "several labels, list them in a table's cell, as in 'cat; dog'."
        )


def log_counts(source: object, splits: dict[str, Split], loaded: SourceSplits) -> None:
    order = ("train", "validation", "test", "labelled")
    counts = {name: len(splits[name]) for name in order if name in splits}
    if loaded.left_out:
        counts["left out"] = loaded.left_out
    groups = splits["train"].groups if "train" in splits else None
    has_rows = loaded.has_classes and any(x.labels.ndim == 2 for x in splits.values())
    targets = {
        REGRESSION: f"regression of {first_few(loaded.class_names)}",
        RECONSTRUCTION: "reconstruction without labels",
        OWN: "targets for your task",
    }.get(loaded.task, f"{len(loaded.class_names)} classes")
    if loaded.task == SEGMENTATION:
        pixels = splits["train"].labels.sum(0)
        shares = [
            f"{x} ({y:.1%})" for x, y in zip(loaded.class_names, pixels / pixels.sum(), strict=True)
        ]
        targets = (
            f"the background is {shares[0]} and the foreground {first_few(shares[1:])}, in windows"
        )
    logger.info(
        "%s images in %s: %s; %s, %s%s.",
        f"{sum(counts.values()):,}",
        source,
        ", ".join(f"{count:,} {name}" for name, count in counts.items()),
        targets,
        "x".join(map(str, loaded.picture_format.shape)),
        " raw values" * (loaded.picture_format.is_raw and loaded.task != SEGMENTATION)
        + ", several labels an image" * has_rows
        + ("" if groups is None else f"; training has {len(np.unique(groups)):,} whole groups"),
    )


def in_memory_if_small(splits: dict[str, Split]) -> dict[str, Split]:
    if sum(prod(x.images.shape) * x.images.dtype.itemsize for x in splits.values()) > MEMORY_LIMIT:
        return splits
    return {name: x if x.is_lazy else replace(x, images=x.images[:]) for name, x in splits.items()}


def _fingerprint(splits: dict[str, Split], class_names: tuple[str, ...]) -> str:
    total = hashlib.sha256(ascii(class_names).encode())
    for name, split in sorted(splits.items()):
        total.update(f"{name}{split.images.shape}".encode())
        kind = "<f4" if split.labels.dtype.kind == "f" else "<i4"
        labels = b"" if split.is_lazy else split.labels.astype(kind).tobytes()
        masks = split.attributes.get(MASK_HASH, _NO_HASHES)
        total.update(split.hashes.tobytes() + labels + masks.tobytes())
    return total.hexdigest()[:32]
