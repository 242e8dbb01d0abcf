"""Inputs and labels that the caller passes: arrays, or any object with a length and an index."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from capsjax.config.schema import (
    CLASS_TASKS,
    CLASSIFICATION,
    RECONSTRUCTION,
    REGRESSION,
    DataConfig,
)
from capsjax.data.classes import marked_labels, ordered
from capsjax.data.dataset import SPLIT_NAMES, sample_rows
from capsjax.data.images.finding import plain_name
from capsjax.data.questions import Unclear
from capsjax.data.readers.data_frames import aligned_frames
from capsjax.data.source import ANY, Label, Listing, Request, Source
from capsjax.data.targets import array_targets, task_of_array
from capsjax.errors import CapsjaxError, first_few, unknown

_ROWS = "Give one label an image or, for several, a row with a 0 or 1 for each class."
_OTHER = "Other targets need capsjax.tasks.Regression, or a subclass of BaseTask."


def array_labels(
    labels: Any, count: int, config: DataConfig, what: str
) -> tuple[list[Label | None], tuple[str, ...]]:
    """Converts integers, strings or multi-hot rows to labels. A missing label becomes "".

    For multi-label rows it also returns the class names: one per column, even a column with no 1.
    """
    if labels is None:
        raise CapsjaxError(f"{what} has no labels, which the task needs.")
    are_objects = getattr(labels, "dtype", None) == np.dtype(object)
    if are_objects and any(np.ndim(x) for x in labels if not isinstance(x, str)):
        labels = list(labels)  # a column whose cells are rows
    if isinstance(labels, list | tuple) and len({np.shape(x) for x in labels}) > 1:
        raise CapsjaxError(f"{what} has lists of labels that differ in length. {_ROWS}")
    labels = np.ma.atleast_1d(labels if np.ma.is_masked(labels) else np.asarray(labels))
    labels = labels.ravel() if labels.size == count else labels
    if len(labels) != count:
        raise CapsjaxError(f"{what} has {count:,} images but {len(labels):,} labels.")
    if labels.ndim == 2 and (np.isin(labels, (0, 1, -1)) | (labels != labels)).all():
        names = tuple(map(str, range(labels.shape[1])))
        return marked_labels(
            np.ma.filled(labels.astype(float), -1), names, config, what
        ), names if (labels.sum(1) > 1).any() else ()
    if labels.ndim != 1:
        cause = f"{what} has labels of shape {labels.shape}. {_ROWS} {_OTHER}"
        raise Unclear(cause, {"predicting a row of numbers": {"task": REGRESSION}})
    values = labels.tolist()  # with None for what is masked
    if any(issubclass(kind, set | dict) for kind in {*map(type, values)}):
        raise CapsjaxError(f"{what} has a set or a dict as a label. {_ROWS}")
    names = {value: _name(value, what) for value in set(values)}
    return [names[value] for value in values], ()


def _name(label: Any, what: str) -> str:
    if label is None or str(label) in ("nan", "<NA>"):
        return ""
    if isinstance(label, float) and not label.is_integer():
        cause = f"{what} has the label {label}. Classes are whole numbers or names. {_OTHER}"
        raise Unclear(cause, {"predicting the number": {"task": REGRESSION}})
    if isinstance(label, bytes):
        label = label.decode(errors="backslashreplace")
    return plain_name(str(int(label) if isinstance(label, float) else label))


def _are_names(given: Sequence[tuple[Sequence[Label | None], Sequence[str]]]) -> list[bool]:
    """For each split's labels and class names, whether they are those names and not indices.

    With classes named 1 to 5, a split that lacks class 5 fits both, so the others decide.
    """
    fits = [{*ordered(labels)} <= {*names, ""} for labels, names in given]
    counts = [{*ordered(labels)} <= _by_index(names).keys() for labels, names in given]
    is_shown = any(fit and not count for fit, count in zip(fits, counts, strict=True))
    return [fit and is_shown for fit in fits]


def _named(
    labels: Sequence[Label | None], names: Sequence[str], what: object, *, are_names: bool
) -> list[Label | None]:
    """Replaces labels that index `names` with those names."""
    known, used = {x: x for x in (*names, "")} if are_names else _by_index(names), ordered(labels)
    if len(set(names)) < len(names) or not set(used) <= known.keys():
        raise CapsjaxError(
            f"{what} has {len(names)} class_names, but labels from {used[0]} to {used[-1]}. "
            "Labels must all be those names, which must differ, or all count them from 0."
        )
    renamed = {
        x: known[x] if isinstance(x, str) else x and tuple(map(known.__getitem__, x))
        for x in set(labels)
    }
    return [renamed[label] for label in labels]


def _by_index(names: Sequence[str]) -> dict[str, str]:
    return {str(at): name for at, name in enumerate(names)} | {"": "", "-1": ""}


class Pairs:
    """A user's source, of which only a sample is read before training."""

    def __init__(self, source: Any, name: str, *, needs_targets: bool = True) -> None:
        self._source, self.name, self.count = source, name, len(source)
        self._needs_targets = needs_targets
        self.sample = sample_rows(self.count, min(4096, max(256, self.count // 8)))
        # Class names, where torchvision and Hugging Face keep them.
        features = getattr(source, "features", None)
        label = (
            features.get("label", features.get("labels")) if isinstance(features, Mapping) else None
        )
        names = getattr(source, "classes", getattr(label, "names", ()))
        self.class_names = tuple(map(str, names)) if isinstance(names, Iterable) else ()
        self.are_names = False  # whether the targets are those names, and not their indices

    def __getitem__(self, index: int) -> Any:
        """An input of the sample."""
        return self.pair(self.sample[index])[0]

    def pair(self, row: int) -> tuple[Any, Any]:
        pair = self._source[int(row)]
        if isinstance(pair, Mapping):
            inputs = [
                x for x in ("pixel_values", "input", "inputs", "x", "image", "img") if x in pair
            ]
            targets = [x for x in ("label", "labels", "target", "y") if x in pair]
            pair = [pair[key] for key in inputs[:1] + targets[:1]] if inputs else []
        if not self._needs_targets:
            is_wrapped = isinstance(pair, tuple | list) and len(pair) <= 2
            pair = [*pair[:1], None] if is_wrapped else [pair, None]
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise CapsjaxError(
                f"Give {self.name.lower()} as a pair, (images, labels), or as a source whose "
                "items are (input, target), or dicts with 'image' and 'label'."
            )
        return _plain(pair[0]), np.asarray(pair[1]).tolist()

    def labels(self, targets: list[Any], config: DataConfig) -> list[Label | None]:
        """A batch's labels, read as those of the sample were."""
        labels, _ = array_labels(targets, len(targets), config, self.name)
        if self.class_names:
            return _named(labels, self.class_names, self.name, are_names=self.are_names)
        return labels


def read_arrays(arrays: Any, config: Request) -> Listing:
    """Lists `(images, labels)` or an indexable source, or a dict of either by split."""
    given: dict[str, tuple[Any, Any]] = {}
    by_split = arrays if isinstance(arrays, Mapping) else {"train": arrays}
    by_split, layout = aligned_frames(by_split, config)
    for key, data in by_split.items():
        if key not in SPLIT_NAMES:
            raise unknown("split", key, ("train", "validation", "test"))
        if data is not None and SPLIT_NAMES[key] in given:
            raise CapsjaxError(f"The arrays name the {SPLIT_NAMES[key]} split twice.")
        if data is not None:
            given[SPLIT_NAMES[key]] = _parted(data, f"The {SPLIT_NAMES[key]} data", config.task)
    task = task_of_array(given["train"][1], config) if "train" in given else CLASSIFICATION
    sources, class_names, headings, widths = [], [], (), set()
    for split, (inputs, targets) in given.items():
        name, count = (
            f"The {split} data",
            len(inputs.sample if isinstance(inputs, Pairs) else inputs),
        )
        columns = tuple(map(str, getattr(targets, "columns", ())))  # a data frame's columns
        if headings and columns and columns != headings:
            raise CapsjaxError(f"{name} has the targets {columns}, and another {headings}.")
        headings = headings or columns
        if task not in CLASS_TASKS:
            targets = array_targets(targets, count, task, name)
            sources += [Source(name, split, inputs, [ANY] * count, targets=targets)] * bool(count)
            continue
        labels, names = array_labels(targets, count, config, name)
        if isinstance(inputs, Pairs):
            names = names or _range_of(ordered(labels))
        else:
            widths |= {*np.shape(targets)[1:]} - {1} if count > 1 else set()
            if len(widths) > 1:
                raise CapsjaxError(
                    f"The splits' rows of labels have {first_few(sorted(widths))} columns."
                )
        class_names += names
        sources += [Source(name, split, inputs, labels)] if labels else []
    if not any(source.split == "train" for source in sources):
        raise CapsjaxError("There are no training images in the arrays.")
    if task not in CLASS_TASKS:
        return Listing(sources, task=task, target_names=headings, layout=layout)
    if named := [x for x in sources if isinstance(x.inputs, Pairs) and x.inputs.class_names]:
        names = min(named, key=lambda source: source.split != "train").inputs.class_names
        return Listing(with_class_names(sources, names), names)
    used = ordered([*class_names, *(label for x in sources for label in set(x.labels))])
    return Listing(sources, used if class_names else (), layout=layout)


def _parted(data: Any, name: str, task: str) -> tuple[Any, Any]:
    """Separates inputs from targets. For an indexable source, the targets are its sample's."""
    if isinstance(data, tuple | list) and len(data) == 2:
        return _inputs(data[0]), data[1]
    if hasattr(data, "iloc") and np.ndim(data) == 2 and task != RECONSTRUCTION:
        raise CapsjaxError(f"{name} is a table. Give its columns as a pair, (images, labels).")
    if task == RECONSTRUCTION and hasattr(data, "shape"):
        return _inputs(data), None
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__") and len(data)):
        raise CapsjaxError(f"{name} needs examples, a length and an index. A stream cannot resume.")
    pairs = Pairs(data, name, needs_targets=task != RECONSTRUCTION)
    targets = [pairs.pair(row)[1] for row in pairs.sample]
    return pairs, None if all(target is None for target in targets) else targets


def with_class_names(sources: list[Source], names: tuple[str, ...]) -> list[Source]:
    """Names the labels by each source's `classes`, or else by the dataset's `names`."""
    own = [(isinstance(x.inputs, Pairs) and x.inputs.class_names) or names for x in sources]
    readings, named = _are_names([(x.labels, y) for x, y in zip(sources, own, strict=True)]), []
    for source, classes, reading in zip(sources, own, readings, strict=True):
        if stray := set(classes) - set(names):
            raise CapsjaxError(f"{source.name} has the class {min(stray)!r}, which training lacks.")
        if isinstance(source.inputs, Pairs):
            source.inputs.class_names, source.inputs.are_names = classes, reading
        labels = _named(source.labels, classes, source.name, are_names=reading)
        named.append(replace(source, labels=labels))
    return named


def _inputs(images: Any) -> Any:
    """The images as an array or a list. Arrays on disk stay on disk."""
    is_in_memory = any(hasattr(images, name) for name in ("__dlpack__", "to_numpy"))
    if is_in_memory or not hasattr(images, "__getitem__"):
        images = np.atleast_1d(np.asanyarray(images))
    kind = getattr(getattr(images, "dtype", None), "kind", "")
    if kind == "O" and images.ndim == 2:  # a data frame whose columns differ in type
        with suppress(ValueError, TypeError):
            return images.astype(np.float32)
    if isinstance(images, list | tuple) or kind in ("O", "U"):
        return list(map(str if kind == "U" else _plain, images))
    return images


def _plain(item: Any) -> Any:
    return os.fspath(item) if isinstance(item, os.PathLike) else item


def _range_of(names: tuple[str, ...]) -> tuple[str, ...]:
    """Fills the gaps in numbered class names, since a sample may miss a class. Else ()."""
    if not names or not all(map(str.isdecimal, names)) or int(names[-1]) > 2 * len(names):
        return ()
    return tuple(map(str, range(int(names[0]), int(names[-1]) + 1)))
