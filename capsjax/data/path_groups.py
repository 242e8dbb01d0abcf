"""Groups that only the images' paths show: inner folders, or the first words of file names."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from capsjax.data.groups import LEAST_GROUPS, Groups, divides, numbered, person_in_path
from capsjax.data.source import Label, split_of

SplitOf = Callable[[str], str | None]
Words = tuple[str, ...]
Keys = Sequence[Hashable]  # equal for the images of one group

_LARGE_GROUP, _MANY_GROUPS = 50, 20  # in images, and in one class
_WORDS = re.compile(r"[^\W\d_]+|\d+")
_HASH = re.compile(r"[\da-f]{8,}")  # a file name that is a hash, whose prefix means nothing


class _Clues(NamedTuple):
    label: str
    folders: Words
    name: Words
    person: int | None


def groups_in_paths(
    paths: Sequence[str],
    classes: Sequence[Label | None],
    splits: Sequence[str],
    split_of_folder: SplitOf = split_of,
) -> Groups | None:
    """Infers groups, which never divide a numbered person, such as patient_07.

    A held-out image gets the number of the training group that it belongs to, or else -1.
    `split_of_folder` gives the split that a folder's name states, if any.
    """
    rows, is_trained = _clues(paths, classes, split_of_folder), np.equal(splits, "train")
    trained, held = ([rows[at] for at in np.flatnonzero(x)] for x in (is_trained, ~is_trained))
    keys, held_keys = _by_leading_words(trained, held)
    people = [x.person for x in trained]
    by_class = Counter(x for x, y in {(x.label, x.person) for x in trained} if y is not None)
    if max(by_class.values(), default=0) >= LEAST_GROUPS:
        if divides(keys, people):
            keys = [x if y is None else ("person", y) for x, y in zip(keys, people, strict=True)]
        # Where most numbers recur in several classes, each class may number its own people.
        restarts = 2 * (by_class.total() - len({*people} - {None})) >= min(by_class.values())
        homes = {(x.label * restarts, x.person): y for x, y in zip(trained, keys, strict=True)}
        held_keys = [
            key if x.person is None else homes.get((x.label * restarts, x.person))
            for x, key in zip(held, held_keys, strict=True)
        ]
    if len({*keys}) == len(keys) and {*keys}.isdisjoint(held_keys):
        return None
    groups = np.empty(len(rows), np.int64)
    groups[is_trained] = numbers = numbered(keys)
    known = dict(zip(keys, numbers.tolist(), strict=True))
    groups[~is_trained] = [known.get(key, -1) for key in held_keys]
    return groups


def _clues(
    paths: Sequence[str], classes: Sequence[Label | None], split_of_folder: SplitOf
) -> list[_Clues]:
    # The first and last paths in sorted order have the same common root as all the paths.
    root = len(os.path.commonpath([min(paths), max(paths)]))
    parts = [path[root:].rpartition("/") for path in paths]
    folders = _without_splits({folder for folder, _, _ in parts}, split_of_folder)
    rows = []
    for (folder, _, file), label in zip(parts, classes, strict=True):
        label = label if isinstance(label, str) else ""
        name = file.lower().rpartition(".")[0].removeprefix(label.lower() * label.isalpha())
        words = (name,) if _HASH.fullmatch(name) else tuple(_WORDS.findall(name))
        inner = tuple(x for x in folders[folder] if x != label.lower())
        found = person_in_path(f"{folder}/{file}")
        rows.append(_Clues(label, inner, words, int(found[1]) if found else None))
    return rows


def _without_splits(folders: set[str], split_of_folder: SplitOf) -> dict[str, Words]:
    """Each folder's parts, but for splits. Names such as train_1 and train_2 may be groups."""
    named = defaultdict(set)
    for depth, name in {pair for folder in folders for pair in enumerate(folder.split("/"))}:
        if split_of_folder(name):
            named[depth].add(name)
    splits = {
        (x, name)
        for x, names in named.items()
        if len({*map(split_of_folder, names)}) == len(names)
        for name in names
    }
    return {
        folder: tuple(y.lower() for x, y in enumerate(folder.split("/")) if (x, y) not in splits)
        for folder in folders
    }


def _by_leading_words(trained: list[_Clues], held: list[_Clues]) -> tuple[Keys, Keys]:
    """Keys by folders, or else by names. A held-out image has a key only if training shares it."""
    for are_names in (False, True):
        words = [(x.label, x.name if are_names else x.folders) for x in (*trained, *held)]
        by_class = defaultdict(list)
        for label, each in words[: len(trained)]:
            by_class[label].append(each)
        depths = {label: _depth(each, are_names) for label, each in by_class.items()}
        pairs = [(x, y[: depths[x]] if depths.get(x) else at) for at, (x, y) in enumerate(words)]
        known, keys = {*pairs[: len(trained)]}, [key for _, key in pairs[: len(trained)]]
        # IDs may restart in each class, so a held-out image must share the class too.
        shared = [key if (x, key) in known and key else None for x, key in pairs[len(trained) :]]
        if are_names and len(known) < len(trained):
            return keys, _convincing(trained, keys, held, shared)
        if not are_names and (len(known) < len(trained) or any(shared)):
            return keys, shared
    return [*range(len(trained))], [None] * len(held)


def _depth(words: list[Words], are_names: bool) -> int:
    """How many leading words divide a class into enough groups, or 0 if no number does."""
    for depth in range(1, max(map(len, words)) + 1):
        sizes = Counter(each[:depth] for each in words).values()
        # Many names that start with "img", beside a few unique ones, do not form groups.
        is_family = 3 * max(sizes) > len(words) and sum(x > 1 for x in sizes) < LEAST_GROUPS
        if len(sizes) >= LEAST_GROUPS and not (are_names and is_family):
            return depth
    return 0


def _convincing(trained: list[_Clues], keys: Keys, held: list[_Clues], shared: Keys) -> Keys:
    """The `shared` keys, if they seem to name patients or objects, and do not match by chance."""
    by_class = defaultdict(list)
    for clues, key in zip(trained, keys, strict=True):
        by_class[clues.label].append((key, clues.name))
    labels = {x.label for x, key in zip(held, shared, strict=True) if key}
    labels = {label for label in labels if _are_ids(*zip(*by_class[label], strict=True))}
    names = {(x.label, x.name) for x in trained}
    forms = {_form(name) for _, name in names}
    shared = [
        key if x.label in labels and _form(x.name) in forms else None
        for x, key in zip(held, shared, strict=True)
    ]
    # If whole names recur, each split has numbered its images afresh.
    recur = [(x.label, x.name) in names for x, key in zip(held, shared, strict=True) if key]
    is_clear = 2 * sum(recur) < len(recur) and 20 * len(recur) >= len(held)
    return shared if is_clear else [None] * len(held)


def _are_ids(keys: Sequence[Words], names: Sequence[Words]) -> bool:
    """Tells a class's IDs from random names, and from a few sources, years or breeds."""
    sizes = Counter(keys).values()
    is_numbered = 10 * sum(any(_form(key)) for key in keys) >= 9 * len(keys)
    forms = Counter(map(_form, keys if is_numbered else names))
    is_regular = 10 * max(forms.values()) >= 9 * len(keys)
    are_grouped = 2 * sum(size for size in sizes if size > 1) > len(keys)
    are_kinds = max(sizes) > _LARGE_GROUP and not (is_numbered and len(sizes) >= _MANY_GROUPS)
    return is_regular and are_grouped and not are_kinds


def _form(words: Words) -> tuple[bool, ...]:
    return tuple(map(str.isdigit, words))
