"""Datasets and their splits: labelled images of one size."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

import numpy as np
from jaxtyping import Int

from capsjax.config.schema import CLASS_TASKS, CLASSIFICATION
from capsjax.data.images.formats import PictureFormat
from capsjax.data.images.stacks import ImageStack, Rows, image_hashes, take
from capsjax.data.labels import Labels

SPLITS = ("train", "validation", "test")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
FILE_HASH, MASK_HASH, GROUP_HASH = "file_hash", "mask_hash", "group_hash"  # among the attributes
ROW, ROW_PREFIX = "source_row", "source_row_prefix"  # attributes that `Split.name_of` joins

Layout = Sequence[Sequence[str]]
"""The headings of a table's columns of values, by channel."""


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """Labelled images.

    Attributes:
        images: `[count, height, width, channels]`, in uint8 or, for raw values, float32. A large
            set stays on disk; a slice or an integer array of it gives an ndarray either way.
        labels: Indices into the dataset's class names, or multi-hot rows for multi-label data. For
            regression they are the targets, and for unlabelled data the rows are empty. For
            segmentation they count each class's pixels.
        groups: Equal for examples that must stay on one side of a split.
        paths: The file that each image came from.
        attributes: Other per-example values, such as smallNORB's azimuth.
        is_lazy: Whether the images are read on demand and never all at once, as for a user's own
            source. The labels may be lazy too.
        known_hashes: The value of `hashes`, if it is already computed.
    """

    images: ImageStack
    labels: Labels
    groups: Int[np.ndarray, "count"] | None = None
    paths: tuple[str, ...] | None = None
    attributes: dict[str, np.ndarray] = field(default_factory=dict)
    is_lazy: bool = False
    known_hashes: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Split(images of shape {self.images.shape})"

    def take(self, rows: Rows) -> "Split":
        """The examples at `rows`."""
        return Split(
            take(self.images, rows),
            cast(Labels, take(self.labels, rows)),
            None if self.groups is None else self.groups[rows],
            None if self.paths is None else tuple(self.paths[row] for row in rows),
            {name: values[rows] for name, values in self.attributes.items()},
            self.is_lazy,
            None if self.known_hashes is None else self.known_hashes[rows],
        )

    def name_of(self, row: int) -> str | int:
        """An example's file, its line as in "table.csv:7", or its index in the user's arrays."""
        if self.paths:
            return self.paths[row]
        number = int(self.attributes[ROW][row]) if ROW in self.attributes else row
        prefixes = self.attributes.get(ROW_PREFIX)
        return number if prefixes is None else f"{os.fsdecode(prefixes[row])}{number}"

    def with_rows(self) -> "Split":
        """This split with its examples' present rows as their names, unless they have names."""
        return (
            self
            if self.paths
            else replace(self, attributes={ROW: np.arange(len(self))} | self.attributes)
        )

    @cached_property
    def sample(self) -> "Split":
        """The examples that statistics come from: all of them, unless the split is lazy."""
        if not self.is_lazy:
            return self
        rows = sample_rows(len(self), 256)
        return Split(self.images[rows], self.labels[rows])

    @property
    def hashes(self) -> np.ndarray:
        """A hash per image, equal for exact copies. A user's lazy source gets distinct ones."""
        return image_hashes(self.images) if self.known_hashes is None else self.known_hashes

    def hashed(self) -> "Split":
        """This split with its hashes stored, so that subsets need not compute them again."""
        return replace(self, known_hashes=self.hashes)


def sample_rows(count: int, most: int) -> Rows:
    """A fixed random sample of rows, plus the first and last: data is often sorted by class."""
    drawn = np.random.RandomState(0).permutation(count)[:most]
    return np.unique([*drawn, 0, count - 1])


@dataclass(frozen=True, eq=False)
class Dataset:
    """The splits of a run. `fingerprint` changes with their content, and with nothing else.

    `task` says what the labels are. For regression, `class_names` are the targets' names.
    If the source is a table, `label_column` and `layout` have its labels' and its values' headings.
    """

    train: Split
    validation: Split | None
    test: Split | None
    class_names: tuple[str, ...]
    fingerprint: str
    picture_format: PictureFormat
    task: str = CLASSIFICATION
    label_column: str = ""
    layout: Layout = ()


@dataclass(eq=False)
class SourceSplits:
    """The splits as a source names them, before any validation data is drawn."""

    splits: dict[str, Split]
    class_names: tuple[str, ...]
    picture_format: PictureFormat
    warnings: list[str] = field(default_factory=list)
    left_out: int = 0  # the number of images that the warnings report as left out
    task: str = CLASSIFICATION
    label_column: str = ""
    layout: Layout = ()

    @property
    def has_classes(self) -> bool:
        return self.task in CLASS_TASKS
