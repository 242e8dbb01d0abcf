"""Wraps a user's own source as a split that is read on demand, apart from a small sample."""

import hashlib
import logging
from dataclasses import replace
from typing import Any

import numpy as np

from capsjax.config.schema import DataConfig
from capsjax.data.classes import names_in, parts_of, positions
from capsjax.data.dataset import SourceSplits, Split
from capsjax.data.images.stacks import StreamedImages, image_hashes
from capsjax.data.labels import as_rows, class_counts
from capsjax.data.readers.arrays import Pairs
from capsjax.data.source import Source
from capsjax.data.storing import streamed
from capsjax.data.targets import array_targets, as_stored
from capsjax.errors import CapsjaxError

logger = logging.getLogger(__name__)


def is_lazy(source: Source) -> bool:
    return not isinstance(source.inputs, list | np.ndarray | StreamedImages)


def as_lazy(source: Source, stored: SourceSplits, config: DataConfig) -> Split:
    """`source` as a lazy split. `stored` holds its sample, or every row of an array on disk."""
    split = replace(stored.splits[source.split], is_lazy=True)
    sample = split.sample
    # Inputs that differ on each read, as under augmentation, cannot identify the data.
    is_steady = np.array_equal(split.images[:4], split.images[:4])
    known = image_hashes(sample.images) if is_steady else np.zeros(0)
    digest = hashlib.sha256(source.split.encode() + known.tobytes() + split.labels.tobytes())
    if isinstance(source.inputs, Pairs):
        may_balance = stored.has_classes and config.balanced is None and source.split == "train"
        counts = class_counts(split.labels, len(stored.class_names)) if may_balance else np.ones(1)
        if counts.max() > 5 * counts.min():
            logger.info(
                "The classes of your source seem uneven. data.balanced=true draws them equally "
                "often, for which it reads every example once."
            )
        split = _whole(source.inputs, split, stored, config)
    places = np.arange(len(split), dtype=np.uint64) + np.frombuffer(digest.digest(), np.uint64)[0]
    return replace(split, known_hashes=places)


def _whole(pairs: Pairs, sample: Split, stored: SourceSplits, config: DataConfig) -> Split:
    targets: list[Any] = [None] * pairs.count  # cached as inputs are read, to avoid a second read
    names, shape, dtype = stored.class_names, sample.labels.shape[1:], sample.labels.dtype

    def read_input(row: int) -> Any:
        item, targets[row] = pairs.pair(row)
        return item

    def given(rows: np.ndarray) -> list[Any]:
        for row in (row for row in rows.tolist() if targets[row] is None):
            read_input(row)
        return [targets[row] for row in rows.tolist()]

    def read_targets(rows: np.ndarray) -> np.ndarray:
        if not sample.labels.size or not len(rows):
            return np.zeros((len(rows), *shape), dtype)
        found = array_targets(given(rows), len(rows), stored.task, pairs.name)
        for row, target in zip(rows, found, strict=True):
            if len(shape) > 1:  # too large to keep
                targets[row] = None
            if target.shape != shape or not np.isfinite(target).all():
                raise CapsjaxError(f"{pairs.name} has no finite target of shape {shape} at {row}.")
        return as_stored(found).astype(dtype)

    def read_labels(rows: np.ndarray) -> np.ndarray:
        labels = pairs.labels(given(rows), config)
        labels = [parts_of(label, config.label_separator) for label in labels]
        for row, label in zip(rows, labels, strict=True):
            if not {*names_in(label)} <= {*names} or not (shape or len(names_in(label)) == 1):
                raise CapsjaxError(
                    f"{pairs.name} has the label {targets[row]!r} at {row}, which is unlike those "
                    "of its sample. Give the source all the classes' names as its `classes`."
                )
        found = positions(labels, names)
        return as_rows(found, len(names)) if shape else found

    rows, read = np.arange(pairs.count), read_labels if stored.has_classes else read_targets
    labels: Any = StreamedImages(read, rows, shape, dtype)
    return Split(
        streamed(read_input, rows, stored.picture_format, pairs.name), labels, is_lazy=True
    )
