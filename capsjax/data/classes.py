"""From the labels that people write to class names and positions."""

import difflib
import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from capsjax.data.images.decoding import first_few
from capsjax.data.images.finding import plain_name
from capsjax.data.labels import Labels, class_counts
from capsjax.errors import CapsjaxError, unknown

logger = logging.getLogger(__name__)

Label = str | tuple[str, ...]
"""A picture's class, or any number of them."""

_NO_LABEL = re.compile(r"|\?|NA|NULL|(?i:#?n/a|<na>|nan)")
_ROWS = "Give one label an image or, for several, a row with a 0 or 1 for each class."
_PERHAPS_NO_LABEL = {"none", "null", "na", "unknown", "missing", "-", "-99", "-999", "-9999"}


def _number(name: str) -> int | None:
    return int(name) if re.fullmatch(r"-?[0-9]{1,18}", name) else None


def ordered(labels: Iterable[Label]) -> tuple[str, ...]:
    """The distinct names, sorted: by value if all are whole numbers."""
    names = sorted({name for label in set(labels) for name in names_in(label)})
    if all(_number(name) is not None for name in names):
        names.sort(key=int)
    return tuple(names)


def names_in(label: Label) -> tuple[str, ...]:
    return (label,) if isinstance(label, str) else label


def positions(labels: Iterable[Label], class_names: Sequence[str]) -> Labels:
    """Rows of 0 and 1 if any label is a tuple."""
    index, labels = {name: position for position, name in enumerate(class_names)}, list(labels)
    if all(isinstance(label, str) for label in labels):
        return np.array([index[str(label)] for label in labels], np.int32)
    rows = np.zeros((len(labels), len(class_names)), np.int32)
    for row, label in zip(rows, labels, strict=True):
        row[[index[name] for name in names_in(label)]] = 1
    return rows


def array_labels(labels: Any, count: int, what: str) -> tuple[Sequence[Label], tuple[str, ...]]:
    """`label_names`, or each row's names if rows of 0 and 1 are not one-hot; and all the names.

    Every column of such rows is a class, whether or not it has a 1.
    """
    if isinstance(labels, list | tuple) and len({np.shape(x) for x in labels}) > 1:
        raise CapsjaxError(f"{what} has lists of labels that differ in length. {_ROWS}")
    rows: np.ndarray = np.asarray(labels)
    are_rows = rows.ndim == 2 and rows.shape[-1] > 1 and not np.ma.is_masked(labels)
    if not (are_rows and np.isin(rows, (0, 1)).all() and (rows.sum(axis=1) != 1).any()):
        return (names := label_names(labels, count, what)), ordered(names)
    if len(rows) != count:
        raise CapsjaxError(f"{what} has {count:,} images but {len(rows):,} labels.")
    columns = tuple(map(str, range(rows.shape[-1])))
    return [tuple(columns[at] for at in np.flatnonzero(row)) for row in rows], columns


def label_names(labels: Any, count: int, what: str) -> list[str]:
    """An array of integers, strings or one-hot rows, as one name for each of `count` images."""
    is_masked, labels = np.ma.is_masked(labels), np.asarray(labels)
    if is_masked or labels.dtype == object:  # as pandas keeps strings
        if is_masked or any(label is None or label != label for label in labels.ravel().tolist()):
            raise CapsjaxError(f"{what} has missing labels. Give every image one.")
        labels = np.array(labels.tolist())
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)
    if labels.ndim != 1:
        raise CapsjaxError(f"{what} has labels of shape {labels.shape}. {_ROWS}")
    if len(labels) != count:
        raise CapsjaxError(f"{what} has {count:,} images but {len(labels):,} labels.")
    if labels.dtype.kind == "f":
        whole = np.isfinite(labels) & (labels == np.round(labels))
        if not whole.all():
            raise CapsjaxError(
                f"{what} has the label {labels[~whole][0]}. Labels are whole numbers or names."
            )
        labels = labels.astype(np.int64)
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8", "backslashreplace")
    return [plain_name(str(label)) for label in labels.tolist()]


def check_meanings(class_names: Sequence[str], source: object, *, are_folders: bool) -> None:
    """Refuses what programs write for a missing label, and warns of what may be none or several.

    A folder's name was chosen by a person, for whom NA may be North America.
    """
    numbers = {_number(name) for name in class_names}
    # -1 is a class where labels are signs or go further down, and otherwise a gap.
    is_gap = {x for x in numbers if x is not None and x < 0} == {-1} and not numbers <= {-1, 0, 1}
    for name in class_names:
        is_marker = _NO_LABEL.fullmatch(name.strip()) or (name == "-1" and is_gap)
        if (is_marker and not are_folders) or name.lower() in ("unlabeled", "unlabelled"):
            raise CapsjaxError(
                f"{source} has the label {name!r}, which marks a missing one. Leave those pictures "
                "out or, if it is a class, give it another name."
            )
        if (
            is_marker
            or name.lower() in _PERHAPS_NO_LABEL
            or (name == "-1" and numbers == {-1, 0, 1})
        ):
            logger.warning(
                "%r is trained as a class of %s. If it marks a missing label, leave those out.",
                name,
                source,
            )
    if not are_folders and (combined := _combined_labels(class_names)):
        logger.warning(
            "Several labels may be meant, but each of these is one class of %s: %s. To split a "
            "table's cells, set data.label_separator.",
            source,
            first_few([*map(repr, combined)]),
        )


def _combined_labels(class_names: Sequence[str]) -> list[str]:
    """The names that look like lists of several labels, such as "rot spots" beside "rot"."""
    parts = {x: frozenset(re.split(r"\s*[,+/]\s*|\s+", x.strip("()"))) for x in class_names}
    uses, known = Counter(word for words in parts.values() for word in words), set(parts.values())
    return [
        name
        for name, words in parts.items()
        if re.search(r"[|;]|^\[.*,", name)
        or any(words - {word} in known and uses[word] > 1 for word in words)
    ]


def check_classes(class_names: Sequence[str], labels: Mapping[str, Labels], source: object) -> None:
    """Refuses labelled splits that cannot train a classifier of all these classes."""
    counts = {name: class_counts(part, len(class_names)) for name, part in labels.items()}
    if "train" not in counts or not counts["train"].any():
        raise CapsjaxError(f"There are no training pictures in {source}.")
    _check_several(labels, source)
    trained = [name for name, count in zip(class_names, counts["train"], strict=True) if count]
    absent = [name for name, count in zip(class_names, counts["train"], strict=True) if not count]
    for name in absent:
        holders = [split for split in counts if counts[split][class_names.index(name)]]
        if holders:
            nearest = difflib.get_close_matches(name, trained, n=1)
            mend = (
                f"Is it {nearest[0]!r}?"
                if nearest
                else "Add training pictures or, if those lack labels, move them away."
            )
            raise CapsjaxError(
                f"The class {name!r} is only in the {holders[0]} split of {source}. {mend}"
            )
    if absent:
        raise CapsjaxError(
            f"Empty class in {source}: {first_few([repr(name) for name in absent])}. "
            "Add pictures that can be read, or remove the class."
        )
    if len(trained) < 2:
        raise CapsjaxError(
            f"There is only one class in {source}, {trained[0]!r}. Training needs at least two."
        )


def _check_several(labels: Mapping[str, Labels], source: object) -> None:
    """Without a training picture of several labels, rows are more likely a slip than a task."""
    sums = {name: part.sum(1) for name, part in labels.items() if part.ndim == 2}
    if not sums or ("train" in sums and sums["train"].max() > 1):
        return
    for name, counts in sums.items():
        if (counts != 1).any():
            row = int(np.argmax(counts != 1))
            raise CapsjaxError(
                f"The {name} split of {source} has {counts[row]} labels for its picture {row} "
                "(counted from 0), but no training picture has several. Give it one."
            )
    raise CapsjaxError(
        f"No picture of {source} has several labels. Set data.label_separator to the text between "
        "a cell's labels, or unset it."
    )


def match_classes(names: Sequence[str], class_names: Sequence[str]) -> Labels:
    """Where each name is among a run's classes. A number is a name, and never a position."""
    index = {plain_name(name): position for position, name in enumerate(class_names)}
    numbered = {_number(name): position for name, position in index.items()}
    numbered.pop(None, None)
    matched = [index.get(name, numbered.get(_number(name), -1)) for name in names]
    if -1 not in matched:
        return np.array(matched, np.int32)
    if _number(stray := names[matched.index(-1)]) is None or numbered:
        raise unknown("class", stray, class_names)
    raise CapsjaxError(
        f"The label {stray} is a number, and nothing says which of the run's classes it means: "
        f"{first_few([*map(repr, class_names)])}. Give names as the labels, or class_names in an "
        ".npz file."
    )
