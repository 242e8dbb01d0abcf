"""Drawing validation data, or a fold, from the training split."""

import itertools
import warnings
from collections import Counter

import numpy as np
from jaxtyping import Bool

from capsjax.data.labels import Labels
from capsjax.errors import CapsjaxError


def hold_out(
    labels: Labels, groups: np.ndarray | None, hashes: np.ndarray, fraction: float
) -> Bool[np.ndarray, "count"]:
    """Marks `fraction` of each class, in whole groups, and never all of a class.

    The draw is the same in every run, so that seeds are compared on the same images.
    """
    random = np.random.RandomState(0)  # unlike a Generator's, its stream never changes
    sizes = np.bincount(labels)
    targets = np.minimum(np.floor(fraction * sizes + 0.5), sizes - 1).astype(int)
    if groups is not None:
        return _whole_groups(labels, groups, targets, random)
    # Images with exact copies are drawn last, since a copy in training would leak the answer.
    _, image, copies = np.unique(hashes, return_inverse=True, return_counts=True)
    order = np.lexsort((random.permutation(len(labels)), copies[image] > 1, labels))
    rank = np.empty(len(labels), int)
    rank[order] = np.arange(len(labels)) - (np.cumsum(sizes) - sizes)[labels[order]]
    return rank < targets[labels]


def hold_out_unseen(
    labels: Labels, groups: np.ndarray, fraction: float, is_seen: np.ndarray, was_held: np.ndarray
) -> Bool[np.ndarray, "count"]:
    """Like `hold_out`, but only from the groups in which no image is marked by `is_seen`.

    What an earlier run held out stays held out, unless that is far more than `fraction`.
    """
    free, sizes = ~np.isin(groups, groups[is_seen]), np.bincount(labels)
    wanted = np.floor(fraction * sizes + 0.5)
    held = free & np.isin(groups, groups[was_held])
    kept = np.bincount(labels[held], minlength=len(sizes))
    if kept.sum() > 2 * wanted.sum() or (kept >= sizes.clip(1)).any():
        held, kept = np.zeros_like(held), 0
    free &= ~held
    # Train on at least half of the unseen images: they are the reason for fine-tuning.
    most = np.bincount(labels[free], minlength=len(sizes)) // 2
    targets = np.clip(wanted - kept, 0, most).astype(int)
    if free.any():
        held[free] = _whole_groups(labels[free], groups[free], targets, np.random.RandomState(0))
    return held


def _whole_groups(
    labels: Labels, groups: np.ndarray, targets: np.ndarray, random: np.random.RandomState
) -> Bool[np.ndarray, "count"]:
    """Takes each group, in random order, that brings its classes nearer to their targets."""
    names, groups = np.unique(groups, return_inverse=True)
    members = [Counter[int]() for _ in names]
    for group, label in zip(groups.tolist(), labels.tolist(), strict=True):
        members[group][label] += 1
    sizes, held = np.bincount(labels), np.zeros_like(targets)
    taken = np.zeros(len(names), bool)
    order = random.permutation(len(names))
    # A second pass, smallest group first, serves classes whose groups all exceed their target.
    by_size = sorted(order, key=lambda group: members[group].total())
    for filling, candidates in ((False, order), (True, by_size)):
        for group in candidates:
            classes, counts = np.array([*members[group].items()]).T
            lack = targets[classes] - held[classes]
            if filling:
                helps = ((held[classes] == 0) & (lack > 0)).any()
            else:
                helps = np.abs(lack - counts).sum() < np.abs(lack).sum()
            if helps and not taken[group] and (held[classes] + counts < sizes[classes]).all():
                taken[group] = True
                held[classes] += counts
    return taken[groups]


def fold_of(
    labels: Labels, groups: np.ndarray | None, hashes: np.ndarray, folds: int, fold: int
) -> Bool[np.ndarray, "count"]:
    """Marks one of `folds` stratified parts. Groups, or else exact copies, stay together."""
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    names, units = np.unique(hashes if groups is None else groups, return_inverse=True)
    if min(len(names), np.bincount(labels).max()) < folds:
        raise CapsjaxError(
            f"data.folds is {folds}, but there are only {len(names):,} distinct "
            f"{'images' if groups is None else 'groups'}, and the largest class has "
            f"{np.bincount(labels).max():,} images. Lower it or, if the images are unrelated, "
            "set data.group_column=none."
        )
    # Shuffled here, since scikit-learn's own shuffle differs between its versions.
    units = np.random.RandomState(0).permutation(len(names))[units]
    order, held = np.argsort(units, kind="stable"), np.zeros(len(labels), bool)
    with warnings.catch_warnings(action="ignore"):  # about classes with fewer images than folds
        if len(names) == len(labels):
            parts = StratifiedKFold(folds).split(order, labels[order])
        else:
            parts = StratifiedGroupKFold(folds).split(order, labels[order], units[order])
        held[order[next(itertools.islice(parts, fold, None))[1]]] = True
    if not held.any():
        raise CapsjaxError(f"Fold {fold} is empty, as there are few groups. Lower data.folds.")
    return held
