"""Turns the labels that people write into class names and indices."""

import difflib
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from capsjax.config.schema import NONE, DataConfig
from capsjax.data.images.finding import plain_name
from capsjax.data.labels import Labels, class_counts
from capsjax.data.questions import Unclear
from capsjax.data.source import Label, Listing
from capsjax.errors import CapsjaxError, first_few, unknown

ROWS = "rows"  # as data.label_separator: a table has a row for each label

# Digits match in one way only, or a cell that lists long numbers would take minutes to reject.
NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
NO_VALUE = re.compile(r"|\?|-|NA|(?i:#?n/a|<na>|nan|null|-?inf)|#[A-Z/0]+[!?]")  # the last: #REF!
_NO_CLASS = re.compile("(?i)unlabell?ed|unknown")
_NO_LABEL = re.compile(f"{NO_VALUE.pattern}|(?i:na|none|missing|unlabell?ed|unknown)|-9{{2,}}")
_FORMATTED = re.compile(r"-?\d+([.,](0|00|0000+))?|-?\d([.,]\d+)?[eE][+-]\d\d")
_LIST = re.compile(r"\[[^][]*\]|\([^()]*\)|\{[^{}]*\}")  # as pandas writes one


def _number(name: str) -> int | None:
    return int(name) if re.fullmatch(r"-?[0-9]{1,18}", name) else None


def ordered(labels: Iterable[Label | None]) -> tuple[str, ...]:
    """The distinct names, sorted: by value if all are whole numbers."""
    names = sorted({name for label in set(labels) for name in names_in(label)})
    if all(_number(name) is not None for name in names):
        names.sort(key=int)
    return tuple(names)


def names_in(label: Label | None) -> tuple[str, ...]:
    return (label,) if isinstance(label, str) else label or ()


def plain_label(cell: str) -> str:
    """The cell, with a whole number spelt plainly: 2.00 and 2e+00 are 2, but 007 stays."""
    if _FORMATTED.fullmatch(cell) and not (cell.isascii() and cell.isdigit()):
        number = float(cell.replace(",", "."))
        if number.is_integer():
            return str(int(number))
    return " ".join(cell.split())


def positions(labels: Sequence[Label | None], class_names: Sequence[str]) -> Labels:
    """Class indices of the labels that are not None; multi-hot rows unless each has one name."""
    index = {name: position for position, name in enumerate(class_names)}
    names = [names_in(label) for label in labels if label is not None]
    flat = np.array([index[name] for each in names for name in each], np.int32)
    if set(lengths := list(map(len, names))) <= {1}:
        return flat
    rows = np.zeros((len(names), len(class_names)), np.int32)
    rows[np.repeat(np.arange(len(names)), lengths), flat] = 1
    return rows


def marked_labels(
    marks: np.ndarray, names: Sequence[str], config: DataConfig, what: object
) -> list[Label | None]:
    """Labels from one column per class, where 1 is yes, 0 is no, and anything else is uncertain."""
    is_unsure, rule = (marks != 0) & (marks != 1), config.unknown_labels
    if is_unsure.any() and rule in (None, "class"):
        example = names[int(is_unsure.any(0).argmax())]
        raise Unclear(
            f"{what} has marks that are neither yes nor no, as for {example!r}.",
            {
                "counting them as no": {"unknown_labels": "negative"},
                "counting them as yes": {"unknown_labels": "positive"},
                "leaving those examples out": {"unknown_labels": "drop"},
            },
        )
    is_set = ((marks == 1) | (is_unsure & (rule == "positive"))).tolist()
    is_dropped = is_unsure.any(1) & (rule == "drop")
    return [
        None if dropped else tuple(itertools.compress(names, row))
        for row, dropped in zip(is_set, is_dropped, strict=True)
    ]


def with_meanings(listing: Listing, config: DataConfig) -> Listing:
    """Splits labels that list several classes, and resolves those that may mean "missing".

    Fewer folder names count as missing: a person chose them, so NA may be North America.
    """
    counts = Counter(label for source in listing.sources for label in source.labels)
    separator, rule = config.label_separator, config.unknown_labels
    if not separator and not listing.are_folders:
        _check_single(ordered(counts), listing.sources[0].name)
    meant: dict[Label | None, Label | None] = {x: parts_of(x, separator) for x in counts}
    markers = _markers(ordered(meant.values()), _NO_CLASS if listing.are_folders else _NO_LABEL)
    if listing.sources[0].lines:
        names, table = set(ordered(meant.values())) - markers, listing.sources[0].name
        _check_spellings(names, table)
        key, answer = ("unknown_labels", "class") if separator else ("label_separator", NONE)
        if separator != NONE and getattr(config, key) != answer:
            _check_slips(names, table, {key: answer})
    marked = [x for x in counts if markers & {*names_in(meant[x])}]
    if marked and rule not in ("drop", "class"):
        source = next(source for source in listing.sources if marked[0] in source.labels)
        has = (
            f"the label {marked[0]!r}, which may mark a missing one"
            if marked[0]
            else "no label: it is missing"
        )
        leave_out = f"leaving out those ({sum(counts[x] for x in marked):,})"
        readings = {leave_out: {"unknown_labels": "drop"}}
        readings |= {"a class of that name": {"unknown_labels": "class"}} if marked[0] else {}
        raise Unclear(f"{source.place(source.labels.index(marked[0]))} has {has}.", readings)
    meant |= {x: None for x in marked if rule == "drop" or not x}
    dropped = sum(counts[x] for x in counts if meant[x] is None)
    notes = [f"Left out {dropped:,} examples of unknown label."] * bool(dropped)
    if bare := sum(counts[x] for x in counts if meant[x] == ()):
        notes.append(f"{bare:,} examples have no label, and count as showing no class.")
    return listing._replace(
        sources=[replace(x, labels=[meant[label] for label in x.labels]) for x in listing.sources],
        class_names=tuple(x for x in listing.class_names if rule != "drop" or x not in markers)
        or ordered(meant.values()),
        notes=(*listing.notes, *notes),
        left_out=listing.left_out + dropped,
    )


def parts_of(label: Label | None, separator: str) -> Label | None:
    if label is None or separator in ("", NONE, ROWS):
        return label
    names = set()
    for cell in names_in(label):
        quotes, cell = (" '\"", cell[1:-1]) if _LIST.fullmatch(cell) else (None, cell)
        parts = cell.split(None if separator.isspace() else separator.strip())
        names |= {plain_label(name) for part in parts if (name := part.strip().strip(quotes))}
    return tuple(sorted(names))


def _check_single(names: Sequence[str], source: str) -> None:
    """Asks about names that look like lists, such as "rot|spots", or "rot spots" beside "rot"."""
    for separator in "|;,+/& ":
        parts = {x: frozenset(names_in(parts_of(x, separator))) for x in names}
        known = set(parts.values())
        uses = Counter(word for words in parts.values() for word in words)
        for name, words in parts.items():
            is_plain_list = separator in "|;" or bool(_LIST.fullmatch(name))
            is_reordered = len(known) < len(parts)
            is_shared = any(uses[word] > 1 and words - {word} in known for word in words)
            if len(words) > 1 and (is_plain_list or is_reordered or is_shared):
                raise Unclear(
                    f"{source} has labels such as {name!r}, which may list several.",
                    {
                        "several labels": {"label_separator": separator},
                        "one class of that name": {"label_separator": NONE},
                    },
                )


def _check_spellings(names: set[str], table: str) -> None:
    def key(name: str) -> str:
        return name.lstrip("0") if name.isdigit() else _caseless(name)

    if pair := _first_alike(names, key):
        raise CapsjaxError(
            f"{table} has the labels {pair[0]!r} and {pair[1]!r}. Spell them alike if they are "
            "one class, or more differently if they are two."
        )


def _check_slips(names: set[str], table: str, answer: dict[str, str]) -> None:
    """Asks about names that differ only in full-width letters, punctuation or what joins words."""

    def key(name: str) -> str:
        bare = unicodedata.normalize("NFKC", name).rstrip(".,;:。").strip("'\"“”‘’ ")
        return _caseless(re.sub(r"(?<=[^\W\d_])[ _-](?=[^\W\d_])", "", bare))

    if pair := _first_alike(names, key):
        raise Unclear(
            f"{table} has the labels {pair[0]!r} and {pair[1]!r}. Spell them alike if they are one "
            "class.",
            {"separate classes": answer},
        )


def _first_alike(names: set[str], key: Callable[[str], str]) -> tuple[str, str] | None:
    seen = {}
    for name in sorted(names):
        if (first := seen.setdefault(key(name), name)) != name:
            return first, name
    return None


def _caseless(name: str) -> str:
    """Single letters may well be classes in both cases."""
    return name.casefold() if len(name) > 1 else name


def _markers(names: Sequence[str], usual: re.Pattern[str]) -> set[str]:
    """The names that may mean "missing": `usual` ones, and outlying numbers such as -1 or 99."""
    numbers = {number for name in names if (number := _number(name)) is not None}
    is_gap = min(numbers, default=0) == -1 and len(numbers) > 2
    far = {x for x in (99, 255, 999, 9999) if 0 < 4 * max(numbers - {x}, default=0) < x}
    odd = {*map(str, far), *["-1"] * is_gap}
    return {name for name in names if usual.fullmatch(name) or name in odd}


def check_classes(class_names: Sequence[str], labels: Mapping[str, Labels], source: object) -> None:
    """Refuses labelled splits that cannot train a classifier of all these classes."""
    counts = {name: class_counts(part, len(class_names)) for name, part in labels.items()}
    if "train" not in counts or not counts["train"].any():
        raise CapsjaxError(f"There are no training images in {source}.")
    has_several = labels["train"].ndim == 2 and labels["train"].sum(1).max() > 1
    for name, rows in labels.items():
        if rows.ndim == 2 and not has_several:  # more likely a slip than a task
            row = int(np.argmax(rows.sum(1) != 1))
            raise CapsjaxError(
                f"The {name} split of {source} has {rows[row].sum()} labels for its image {row} "
                "(counted from 0), but no training image has several. Give it one."
            )
    trained = list(itertools.compress(class_names, counts["train"]))
    for at in np.flatnonzero(counts["train"] == 0).tolist():
        name, holders = class_names[at], [split for split in counts if counts[split][at]]
        if not holders:
            raise CapsjaxError(f"Empty class in {source}: {name!r}. Add images, or remove it.")
        nearest = difflib.get_close_matches(name, trained, n=1)
        mend = f"Is it {nearest[0]!r}?" if nearest else "Add training images, or move those away."
        raise CapsjaxError(
            f"The class {name!r} is only in the {holders[0]} split of {source}. {mend}"
        )
    if len(trained) < 2:
        raise CapsjaxError(
            f"There is only one class in {source}, {trained[0]!r}. Training needs at least two."
        )


def match_classes(names: Sequence[str], class_names: Sequence[str]) -> Labels:
    """Each name's index among a run's classes. A number is read as a name, never as an index."""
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
