"""What every reader gives: sources of examples, before any image is decoded."""

import functools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from capsjax.config.schema import DataConfig
from capsjax.data.dataset import SPLIT_NAMES, Layout

Label = str | tuple[str, ...]
"""An example's class, or any number of them."""

ANY: Any = "*"  # the placeholder label of an example whose target is not a class
UNLABELLED = "unlabelled"
_SPLIT_WORDS = {
    **SPLIT_NAMES,
    **{"eval": "validation", "evaluation": "validation", "holdout": "test"},
    **dict.fromkeys(("pred", "predict", "prediction", "unlabeled", UNLABELLED), UNLABELLED),
}
_GLUED = re.compile(r"(?i)(?<![a-z])([xy](?=train|test|val)|(train|test|val)(?=[xy]\b|label))")


@dataclass(frozen=True)
class Request(DataConfig):
    """The data config, plus the task and a trained run's `layout`. An empty task is inferred."""

    task: str = ""
    layout: Layout = ()

    @classmethod
    def of(cls, config: DataConfig, task: str = "") -> "Request":
        request = cls(**vars(config))
        return replace(request, task=task or request.task)

    @property
    def allows_features(self) -> bool:
        """Whether no key says that a table's row is a signal or an image."""
        return not (self.axes or self.image_size or self.values == "pixels")


@dataclass(frozen=True)
class Source:
    """Examples of one split, as `(input, label)` by index.

    Attributes:
        inputs: paths, Pillow images or arrays; in a list, or in one array that may lie on disk.
        labels: None for an example that is left out.
        groups: equal for examples that belong together, and None for one that stands alone.
        lines: each example's line number in the table that lists it.
        targets: the targets, where they are not classes.
        views: each example's viewpoint, as table cells keyed by angle name.
        indices: each example's index in its file, if the source is a part of that.
    """

    name: str
    split: str
    inputs: Any
    labels: Sequence[Label | None]
    groups: Sequence[str | None] | None = None
    lines: Sequence[int] | None = None
    targets: np.ndarray | None = None
    views: Sequence[Mapping[str, str]] = ()
    indices: Sequence[int] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, Label | None]:
        return self.inputs[index], self.labels[index]

    @property
    def are_files(self) -> bool:
        return isinstance(self.inputs, list) and isinstance(self.inputs[0], str)

    @property
    def is_on_disk(self) -> bool:
        return isinstance(self.inputs, np.memmap) or not isinstance(self.inputs, list | np.ndarray)

    @functools.cached_property
    def rows(self) -> list[int]:
        """The rows that are not left out."""
        return [row for row, label in enumerate(self.labels) if label is not None]

    def file_or_place(self, index: int) -> str:
        return self.inputs[index] if self.are_files else self.place(index)

    def place(self, index: int) -> str:
        if self.lines:
            return f"{self.name}, line {self.lines[index]}"
        return (
            self.inputs[index] if self.are_files else f"{self.name}, example {self.number(index)}"
        )

    def number(self, index: int) -> int:
        """The line or the index at which the user finds an example."""
        return (self.lines or self.indices or range(len(self)))[index]


class Listing(NamedTuple):
    """All of a dataset's sources.

    Attributes:
        class_names: the classes, if the data lists them apart from its labels.
        notes: what to tell the user if this reading is taken.
        left_out: the number of images that the notes report as left out.
        files: the files that hold the inputs, unless the inputs are paths themselves.
        axes: the inputs' axis order, if they are arrays in an unusual order.
        are_folders: whether the labels are folders' names, which a person has chosen.
        task: the task that the targets are for, once it is known.
        target_names: the headings of the labels' columns.
        label_column: the value of `data.label_column` that selects a table's labels.
        layout: the headings of the inputs, if a table holds them.
        other_numbers: the headings of a table's other columns of numbers.
        marks: the number of columns, if the labels are rows of 0 and 1 without class names.
        is_later: whether a trained run is to be scored on it, so that no split is drawn from it.
    """

    sources: list[Source]
    class_names: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    left_out: int = 0
    files: tuple[str, ...] = ()
    axes: str = ""
    are_folders: bool = False
    task: str = ""
    target_names: tuple[str, ...] = ()
    label_column: str = ""
    layout: Layout = ()
    other_numbers: tuple[str, ...] = ()
    marks: int = 0
    is_later: bool = False


@functools.lru_cache(4096)
def split_and_rest(name: str) -> tuple[str | None, tuple[str, ...]]:
    """The split in a name such as training_set, seg_test or TestData, and the other words."""
    name = _GLUED.sub(r"\g<0>_", name)
    words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    stems = [re.sub("(set|data|images?)$", "", word) for word in words]
    split = next((_SPLIT_WORDS[stem] for stem in stems if stem in _SPLIT_WORDS), None)
    split = "validation" if split == "test" and "public" in stems else split  # as in contests
    return split, tuple(stem for stem in stems if stem and stem not in _SPLIT_WORDS)


def split_of(name: str) -> str | None:
    return split_and_rest(name)[0]


def name_splits(counts: Counter[str]) -> tuple[dict[str, str], list[str]]:
    """Maps the user's split names to our splits, with notes on those that had to be guessed.

    Unrecognised names fill the missing splits, largest first: train, then test, then validation.
    Of three codes, the first is train even if the test split is a little larger, as in Waterbirds.
    """
    splits = {name: split for name in counts if (split := split_of(name))}
    named = set(splits.values())
    lacking = ["train"] * ("train" not in named) + ["test", "validation"] * (named <= {"train"})
    mute = [name for name, _ in counts.most_common() if name and name not in splits]
    if sorted(counts) in ([*"012"], [*"123"]) and counts[min(mute)] > 0.7 * counts[mute[0]]:
        mute.sort(key=min(mute).__ne__)
    filled = dict(zip(mute, lacking, strict=False))
    notes = [f"{name!r} is taken as the {split} split." for name, split in filled.items()]
    return {name: x for name, x in (splits | filled).items() if x != UNLABELLED}, notes
