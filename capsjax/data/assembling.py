"""From the splits that a source has to those of a run."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import replace
from math import prod

import numpy as np
from jaxtyping import Bool

from capsjax.config.schema import DataConfig
from capsjax.data.dataset import Dataset, SourceSplits, Split
from capsjax.data.labels import class_counts, strata
from capsjax.data.splitting import fold_of, hold_out, hold_out_unseen, warn_of_divided_groups
from capsjax.errors import CapsjaxError

logger = logging.getLogger(__name__)

MEMORY_LIMIT = 256 * 2**20  # bytes of pixels; more than this are streamed from the cache


def assemble(
    source: SourceSplits,
    config: DataConfig,
    name: str,
    *,
    is_arrays: bool,
    keeps_copies: bool,
    known: Mapping[str, Bool[np.ndarray, " count"]] | None = None,
) -> Dataset:
    """Settles the three splits, says what they hold, and takes their fingerprint.

    Args:
        source: the splits that the data states.
        config: the folds, and the share of validation data.
        name: of the source, for messages.
        is_arrays: whether the caller has named the splits, so that none takes another's place.
        keeps_copies: whether held-out splits keep copies of training images, as official ones do.
        known: in each split, the images that the starting weights were trained on.
    """
    splits, hashes = dict(source.splits), dict(source.hashes)
    known_hashes = [hashes[part][rows] for part, rows in (known or {}).items()]
    inherited = np.concatenate([hashes["train"][:0], *known_hashes])

    def move(held: np.ndarray, to: str) -> None:
        train, train_hashes = splits["train"], hashes["train"]
        if to == "test" or not config.folds:
            warn_of_divided_groups(train, held, source.group_hints)
        for part, chosen in ((to, held), ("train", ~held)):
            splits[part], hashes[part] = train.take(np.flatnonzero(chosen)), train_hashes[chosen]

    def leave_out(part: str, others: np.ndarray, reason: str) -> None:
        if part not in splits or not (found := np.isin(hashes[part], others)).any():
            return
        paths = splits[part].paths
        example = f", such as {paths[int(found.argmax())]}" if paths else ""
        logger.warning(
            "Left out %d of the %d %s images, which %s%s.",
            found.sum(),
            len(found),
            part,
            reason,
            example,
        )
        splits[part], hashes[part] = splits[part].take(np.flatnonzero(~found)), hashes[part][~found]
        if found.all():
            del splits[part], hashes[part]

    if not is_arrays and "validation" in splits and "test" not in splits:
        logger.info("%s has no test split, so its validation split is scored as one.", name)
        splits["test"], hashes["test"] = splits.pop("validation"), hashes.pop("validation")
    if config.folds:
        if "test" in splits:
            logger.info("A fold of the training split is scored in place of the test split.")
        train, fold = splits["train"], config.fold or 0
        kinds = strata(train.labels)
        move(fold_of(kinds, train.groups, hashes["train"], config.folds, fold), "test")
        counts = {
            part: class_counts(x.labels, len(source.class_names)) for part, x in splits.items()
        }
        if len(absent := np.flatnonzero((counts["test"] > 0) & (counts["train"] == 0))):
            raise CapsjaxError(
                f"All of the class {source.class_names[absent[0]]!r} falls in fold {fold}: "
                "cross-validation needs two pictures, and two groups, of each class."
            )
    if "validation" not in splits and config.validation_fraction:
        train, fraction = splits["train"], config.validation_fraction
        held = hold_out(strata(train.labels), train.groups, hashes["train"], fraction)
        divides_copies = np.isin(hashes["train"][held], hashes["train"][~held]).any()
        if len(inherited) or (divides_copies and not keeps_copies):
            held = hold_out_unseen(train, hashes["train"], inherited, fraction)
        if held.any():
            move(held, "validation")
        else:
            unseen = " that the starting weights have not trained on" * bool(len(inherited))
            logger.warning("There are too few images or groups%s for validation.", unseen)

    for part in ("validation", "test"):
        leave_out(part, inherited, "the starting weights were trained on")
        if not keeps_copies:
            leave_out(part, hashes["train"], "are also in the training split")
    if "test" in splits and not keeps_copies:
        leave_out("validation", hashes["test"], "are also in the test split")
    if config.folds and "test" not in splits:
        raise CapsjaxError(
            f"Every image of fold {config.fold or 0} is one that the network trains on, or that "
            "train.init_from was trained on, so there is nothing to score."
        )
    log_counts(name, splits, source)
    if keeps_copies:
        _log_copies(splits, hashes)
    splits = in_memory_if_small(splits)
    return Dataset(
        splits["train"],
        splits.get("validation"),
        splits.get("test"),
        source.class_names,
        _fingerprint(splits, hashes, source.class_names),
        source.picture_format,
    )


def log_warnings(loaded: SourceSplits) -> None:
    for warning in loaded.warnings:
        logger.warning("%s", warning)


def log_counts(source: object, splits: dict[str, Split], loaded: SourceSplits) -> None:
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
        " raw values" * loaded.picture_format.is_raw
        + ", several labels a picture" * any(x.labels.ndim == 2 for x in splits.values()),
    )


def _log_copies(splits: dict[str, Split], hashes: dict[str, np.ndarray]) -> None:
    for name, split in splits.items():
        copies = np.flatnonzero(np.isin(hashes[name], hashes["train"])) if name != "train" else []
        if len(copies):
            logger.warning(
                "%d of the %s pictures also occur in the training split%s.",
                len(copies),
                name,
                f", such as {split.paths[copies[0]]}" if split.paths else "",
            )


def in_memory_if_small(splits: dict[str, Split]) -> dict[str, Split]:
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
