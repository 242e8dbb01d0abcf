"""A split's labels: a class index per image, or a multi-hot row for multi-label data."""

import numpy as np
from jaxtyping import Bool, Int, Int32

Labels = Int32[np.ndarray, "count"] | Int32[np.ndarray, "count classes"]


def as_rows(labels: Labels, classes: int) -> Int32[np.ndarray, "count classes"]:
    return labels if labels.ndim == 2 else (labels[:, None] == np.arange(classes)).astype(np.int32)


def class_counts(labels: Labels, classes: int) -> Int[np.ndarray, " classes"]:
    """How many images have each class."""
    return labels.sum(0) if labels.ndim == 2 else np.bincount(labels, minlength=classes)


def most_labels(labels: Labels) -> int:
    """The most labels on one image; at least 2 for multi-label data."""
    return 1 if labels.ndim == 1 else max(int(labels.sum(1).max()), 2)


def strata(labels: Labels) -> Int[np.ndarray, " count"]:
    """One class for each image, by which splits and batches are balanced.

    An image with several labels takes its rarest. Images with none form their own stratum.
    """
    if labels.ndim == 1:
        return labels
    rarest = np.where(labels, labels.sum(0), len(labels) + 1).argmin(1)
    return np.where(labels.any(1), rarest, labels.shape[1])


def agree(labels: Labels, others: Labels) -> Bool[np.ndarray, " count"]:
    return (labels == others).all(tuple(range(1, labels.ndim)))
