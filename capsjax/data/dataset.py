"""What a source gives: labelled splits of equally sized images."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from jaxtyping import Int

from capsjax.data.images.formats import PictureFormat
from capsjax.data.images.stacks import ImageStack, Rows, image_hashes, take
from capsjax.data.labels import Labels

SPLITS = ("train", "validation", "test")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """Labelled images.

    Attributes:
        images: `[count, height, width, channels]`, in uint8 or, for raw values, float32. A large
            set stays on disk; a slice or an integer array of it gives an ndarray either way.
        labels: Positions in the dataset's class names; or, where a picture may have several, rows
            with a 0 or 1 for each class.
        groups: Equal for examples that must stay on one side of a split.
        paths: The file that each image came from.
        attributes: Further facts of each example, such as smallNORB's azimuth.
    """

    images: ImageStack
    labels: Labels
    groups: Int[np.ndarray, "count"] | None = None
    paths: tuple[str, ...] | None = None
    attributes: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Split(images of shape {self.images.shape})"

    def take(self, rows: Rows) -> "Split":
        """The examples at `rows`."""
        return Split(
            take(self.images, rows),
            self.labels[rows],
            None if self.groups is None else self.groups[rows],
            None if self.paths is None else tuple(self.paths[row] for row in rows),
            {name: values[rows] for name, values in self.attributes.items()},
        )


@dataclass(frozen=True, eq=False)
class Dataset:
    """The splits of a run. `fingerprint` changes with their content, and with nothing else."""

    train: Split
    validation: Split | None
    test: Split | None
    class_names: tuple[str, ...]
    fingerprint: str
    picture_format: PictureFormat


@dataclass(eq=False)
class SourceSplits:
    """The splits as a source names them, before any validation data is drawn."""

    splits: dict[str, Split]
    class_names: tuple[str, ...]
    picture_format: PictureFormat
    warnings: list[str] = field(default_factory=list)
    left_out: int = 0  # pictures that the warnings name
    not_pixels: str = ""  # why one of those can be read only as raw values
    odd_metadata: list[str] = field(default_factory=list)  # files that are read in spite of it
    group_hints: dict[str, dict[str, str]] = field(default_factory=dict)  # from a table

    @cached_property
    def hashes(self) -> dict[str, np.ndarray]:
        return {name: image_hashes(split.images) for name, split in self.splits.items()}
