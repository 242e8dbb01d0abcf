"""Targets other than classes: numbers, a user's own arrays, or none."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from capsjax.config.schema import (
    CLASSIFICATION,
    OWN,
    RECONSTRUCTION,
    REGRESSION,
)
from capsjax.data.classes import NO_VALUE, NUMBER, names_in, ordered
from capsjax.data.questions import Unclear
from capsjax.data.source import ANY, Label, Listing, Request, Source
from capsjax.errors import CapsjaxError, first_few

_FEW, _MANY = 4, 16  # counts of distinct numeric labels: few are classes, many may be measurements
_CODE = re.compile(r"0\d+")  # a leading zero makes it a name, not a number
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER_LIKE = re.compile(r"([<>~≈¢-¥₠-₿]|[A-Z]{0,2}\$|[A-Z]{3} )? ?[-+]?\d")
_MARKERS = (-99, -999, -9999, 999, 9999, 99999)
MISSING = re.compile(f"{NO_VALUE.pattern}|(?i:na|none|missing|unknown)")
_NAMES_CLASSES = re.compile(r"(?i)label|class|categ|species|id$|^\d*$")


def is_numeric(cells: Sequence[str] | set[str]) -> bool:
    known = {cell for cell in cells if not MISSING.fullmatch(cell)}
    return bool(known) and all(NUMBER.fullmatch(x) and not _CODE.fullmatch(x) for x in known)


def task_of_array(targets: Any, request: Request) -> str:
    """The task that is stated, or else the one that an array of targets fits."""
    if request.task or targets is None:
        return request.task or RECONSTRUCTION
    if isinstance(targets, list | tuple) and len({np.shape(x) for x in targets}) > 1:
        return CLASSIFICATION
    values = np.asarray(targets)
    if values.dtype.kind not in "iuf" or not (known := values[np.isfinite(values)]).size:
        return CLASSIFICATION
    is_row = values.ndim == 2 and min(values.shape) > 1
    is_soft = is_row and known.min() >= 0 and np.allclose(values.sum(1), 1, atol=1e-3)
    are_measured = np.mean(known % 1 != 0) > 0.25 and len(np.unique(known)) > _FEW
    if values.ndim <= 2 and are_measured and not is_soft:
        return REGRESSION
    return CLASSIFICATION


def array_targets(targets: Any, count: int, task: str, what: str) -> np.ndarray:
    """One target for each example. A missing number is NaN."""
    if task == RECONSTRUCTION or (targets is None and task == OWN):
        return np.zeros((count, 0), np.float32)
    try:
        values = np.asanyarray(targets)
        is_whole = task == OWN and values.dtype.kind in "biu"
        values = values if is_whole else np.ma.filled(values.astype(float), np.nan)
    except (TypeError, ValueError):
        values = None
    if targets is None or values is None or not values.ndim:
        raise CapsjaxError(f"{what} needs numbers as its targets, as many for every image.")
    if values.shape == (1, count):  # as MATLAB stores a vector
        values = values[0] if count > 1 else values
    if len(values) != count:
        raise CapsjaxError(f"{what} has {count:,} images but {len(values):,} targets.")
    if task == REGRESSION and values.ndim > 2:
        raise CapsjaxError(
            f"{what} has targets of shape {values.shape}, and regression takes one number or one "
            "row for each image. For other targets, subclass capsjax.tasks.BaseTask."
        )
    return values


def task_of(listing: Listing, request: Request) -> str:
    """The task for a listing. Asks if numeric labels could be either classes or measurements."""
    if task := request.task or listing.task:
        return task
    counts = Counter(label for source in listing.sources for label in source.labels)
    if request.label_separator or not all(isinstance(label, str) for label in counts):
        return CLASSIFICATION
    names = {x for x in listing.class_names or ordered(counts) if not MISSING.fullmatch(x)}
    if not is_numeric(names):
        _check_no_numbers(names, counts.total(), listing.sources[0].name)
        return CLASSIFICATION
    values = sorted({float(name.replace(",", ".")) for name in names})
    are_unique = len(values) > max(counts.total() / 2, _FEW)
    has_fractions = len(values) > _FEW and any(value % 1 for value in values)
    if len(values) < _MANY and not (are_unique or has_fractions):
        return CLASSIFICATION
    if are_unique and any("." in name for name in names):
        return REGRESSION
    known = [x for x in values if x != -1]  # -1 marks a missing label
    is_count = known[0] in (0, 1) and bool((np.diff(known) == 1).all())
    if is_count and _NAMES_CLASSES.search("".join(listing.target_names).replace("target", "")):
        return CLASSIFICATION
    raise Unclear(
        f"{listing.sources[0].name} has many different numbers as its labels, from {values[0]:g} "
        f"to {values[-1]:g}.",
        {
            "predicting the number": {"task": REGRESSION},
            "a class for each number": {"task": CLASSIFICATION},
        },
    )


def _check_no_numbers(names: set[str], examples: int, source: str) -> None:
    """Asks if labels are numbers but for a unit, or a few cells such as <5."""
    odd = sorted(name for name in names if not is_numeric({name}))
    are_unique = 2 * sum(bool(_NUMBER_LIKE.match(name)) for name in names) > examples
    if len(names) >= _MANY and (are_unique or 10 * len(odd) < len(names)):
        raise Unclear(
            f"{source} has many different numbers as its labels, but {odd[0]!r} is no plain "
            "one. To predict the numbers, mend such labels.",
            {"a class for each label": {"task": CLASSIFICATION}},
        )


def with_targets(listing: Listing, task: str, request: Request) -> Listing:
    """Gives every source its `targets`, and leaves out or refuses the missing ones."""
    if task == RECONSTRUCTION:
        every = [np.zeros((len(x), 0), np.float32) for x in listing.sources]
    else:
        every = [_numbers(x) if x.targets is None else x.targets for x in listing.sources]
    if len(shapes := {targets.shape[1:] for targets in every}) > 1:
        raise CapsjaxError(f"The splits' targets differ in shape: {first_few(sorted(shapes))}.")
    sources, dropped = [], 0
    rows = [x.reshape(len(x), math.prod(x.shape[1:])) for x in every]
    by_source = zip(listing.sources, every, rows, _marked(rows, request), strict=True)
    for source, targets, own, is_marked in by_source:
        is_missing = _missing(source, own, is_marked, request)
        dropped += int(is_missing.sum())
        # Folder labels are kept, to infer groups from. A table's numbers are of no use for that.
        labels = source.labels if listing.are_folders else [ANY] * len(source)
        labels = [None if out else x for x, out in zip(labels, is_missing.tolist(), strict=True)]
        sources.append(replace(source, labels=labels, targets=targets))
    if not any(source.rows for source in sources):
        raise CapsjaxError(f"No image of {sources[0].name} has a target.")
    shape, names = shapes.pop(), listing.target_names or ("value",)
    if len(shape) > 1 or shape == (0,):
        names = ()
    elif shape and len(names) != shape[0]:
        names = tuple(map(str, range(shape[0])))
    notes = (f"Left out {dropped:,} examples of unknown target.",) * bool(dropped)
    return listing._replace(
        sources=sources,
        class_names=names,
        task=task,
        notes=(*listing.notes, *notes),
        left_out=listing.left_out + dropped,
    )


def check_thousands(columns: Sequence[Sequence[str]], source: object) -> None:
    """Refuses a mark that may part thousands. Any other comma in a number is a decimal comma."""

    def marked(mark: str, *columns: Sequence[str]) -> Iterator[str]:
        return (cell for column in columns for cell in column if mark in cell)

    decimal = [x for x in ",." if not all(map(_THOUSANDS.fullmatch, marked(x, *columns)))]
    # A format with three decimals gives every number a comma, and thousands only the large ones.
    full = sum(all("," in x or not NUMBER.fullmatch(x) for x in column) for column in columns)
    decimal = decimal or [","] * (full > max(len(columns) / 2, 3))
    has_commas = any(marked(",", *columns))
    for column, mark in itertools.product(columns, ",."):
        if [mark] != decimal and all(map(_THOUSANDS.fullmatch, marked(mark, column))):
            # 1.037 is a fraction, unless it stands beside commas, or beside 670.
            wholes, own = map(int, filter(str.isdecimal, column)), [*marked(mark, column)]
            if own and (has_commas or max(wholes, default=0) > 10 * max(map(float, own))):
                raise CapsjaxError(
                    f"{source} has numbers such as {min(own)}, whose {mark!r} may part "
                    "thousands or decimals. Use no mark for thousands, and a point for decimals."
                )


def _numbers(source: Source) -> np.ndarray:
    """Parses text labels as numbers."""
    check_thousands([*zip(*map(names_in, set(source.labels)), strict=True)], source.name)

    def number(cell: str, label: Label) -> float:
        if MISSING.fullmatch(cell):
            return np.nan
        if not NUMBER.fullmatch(plain := cell.replace("−", "-")):
            place = source.place(source.labels.index(label))
            raise CapsjaxError(f"{place} has {cell!r}, and a target must be a plain number.")
        return float(plain.replace(",", "."))

    known: dict[Label | None, Any] = {
        x: number(x, x) if isinstance(x, str) else [number(cell, x) for cell in x]
        for x in dict.fromkeys(source.labels)
        if x is not None
    }
    return np.array([known[label] for label in source.labels])


def _marked(rows: list[np.ndarray], request: Request) -> list[np.ndarray]:
    """Where each source has a marker such as -999, far beyond all its other values.

    Once a source shows a marker, others' values need only stay short of it.
    """

    def marks(x: np.ndarray, marker: float, limit: float) -> np.ndarray:
        is_short = x > limit if marker < 0 else x < limit
        return (x == marker) & (is_short | np.isin(x, _MARKERS) | ~np.isfinite(x)).all(0)

    found = [np.zeros(x.shape, bool) for x in rows]
    for marker in _MARKERS if request.unknown_labels != "class" else ():
        if not any((x == marker).any() for x in rows):
            continue
        far = marker / (2 if marker < 0 else 4)
        is_shown = np.any([marks(x, marker, far).any(0) for x in rows], 0)
        for own, x in zip(found, rows, strict=True):
            own |= marks(x, marker, marker) & is_shown
    return found


def _missing(
    source: Source, rows: np.ndarray, is_marked: np.ndarray, request: Request
) -> np.ndarray:
    """Which targets are NaN or marked. It asks before they are left out."""
    is_blank = ~np.isfinite(rows)
    is_missing = (is_blank | is_marked).any(1)
    if is_missing.any() and request.unknown_labels != "drop":
        which = first_few([f"{x:g}" for x in np.unique(rows[is_marked])]) or "no number"
        readings = {
            f"leaving out those with {which} ({is_missing.sum():,})": {"unknown_labels": "drop"}
        }
        has, row = "no number as its target", int(is_blank.any(1).argmax())
        if not is_blank.any():
            readings["that number as it is"] = {"unknown_labels": "class"}
            row = int(is_missing.argmax())
            has = f"the target {rows[row][is_marked[row]][0]:g}, which may mark a missing one"
        raise Unclear(f"{source.place(row)} has {has}.", readings)
    return is_missing


def as_stored(targets: np.ndarray) -> np.ndarray:
    """Casts targets to the 32-bit types that a device computes with."""
    if targets.dtype.kind == "f" and np.abs(targets).max(initial=0) > 1e30:
        raise CapsjaxError("The targets reach beyond 1e30. Give them in a larger unit.")
    if targets.dtype.kind in "iu" and (targets != targets.astype(np.int32)).any():
        raise CapsjaxError("The targets have whole numbers beyond 32 bits. Give them as floats.")
    return targets.astype(np.float32 if targets.dtype.kind == "f" else np.int32)
