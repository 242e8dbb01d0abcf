"""Groups that only the images' paths show: inner folders, or the names of files."""

import math
import os
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt64

from capsjax.data.classes import names_in
from capsjax.data.groups import (
    LEAST_GROUPS,
    NUMBERED_PERSON,
    Groups,
    divides,
    group_hashes,
    numbered,
)
from capsjax.data.source import Label, split_of

SplitOf = Callable[[str], str | None]
Words = tuple[str, ...]
Keys = Sequence[Hashable]  # equal for the images of one group

_LARGE_GROUP, _MANY_GROUPS = 50, 20  # in images, and in one class
_SHARD = re.compile(r"(?i)(part|batch|shard|chunk|(?<![a-z])train)[\W_]*\d+([\W_]+of.*)?$")
_NUMBER = re.compile(r"(?i)p?\d+")
_LATER_CASE = re.compile(r"\d[\W_]*case[\W_]*(\d+)")  # as in slice3_case7
_HASH = r"(?<![^\W_])[\da-f]{8,}(?:(?:-[\da-f]{4}){3}-[\da-f]{12})?(?![^\W_])"  # or a UUID
_WORDS = re.compile(rf"{_HASH}|[^\W\d_]+|\d+")  # a hash is one word, as its prefix means nothing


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
    *,
    is_later: bool = False,
) -> Groups | None:
    """Infers groups, which never divide a numbered person, such as patient_07.

    A held-out image gets the number of the training group that it belongs to, or else -1.
    `split_of_folder` gives the split that a folder's name states, if any.
    Where each class seems to count its own groups, training still joins cat/video1 with dog/video1,
    which costs nothing. Data that `is_later` does not, since its new images would go unscored.
    """
    rows, is_trained = _clues(paths, classes, split_of_folder), np.equal(splits, "train")
    trained, held = ([rows[at] for at in np.flatnonzero(x)] for x in (is_trained, ~is_trained))
    keys, held_keys = _by_leading_words(trained, held, is_later)
    people = [x.person for x in trained]
    by_class = Counter(x for x, y in {(x.label, x.person) for x in trained} if y is not None)
    if max(by_class.values(), default=0) > 1:  # as with a column of patients, a few are enough
        if divides(keys, people):
            keys = [x if y is None else ("person", y) for x, y in zip(keys, people, strict=True)]
        restarts = _restart_in_each_class((x.label, x.person) for x in rows if x.person is not None)
        homes = {(x.label * restarts, x.person): y for x, y in zip(trained, keys, strict=True)}
        held_keys = [
            key if x.person is None else homes.get((x.label * restarts, x.person))
            for x, key in zip(held, held_keys, strict=True)
        ]
    in_class = [(x.label, key) for x, key in zip(trained, keys, strict=True)]
    if is_later and _restart_in_each_class(x for x in in_class if isinstance(x[1], tuple)):
        keys = in_class
    if len({*keys}) == len(keys) and {*keys}.isdisjoint(held_keys):
        return None
    groups = np.empty(len(rows), np.int64)
    groups[is_trained] = numbers = numbered(keys)
    known = dict(zip(keys, numbers.tolist(), strict=True))
    groups[~is_trained] = [known.get(key, -1) for key in held_keys]
    return groups


def groups_in_files(
    files: Sequence[str], classes: Sequence[Label | None], splits: Sequence[str]
) -> Groups | None:
    """Takes each file of examples, but for numbered shards, as one recording or person."""
    rows = zip(files, classes, splits, strict=True)
    trained = {(file, label) for file, label, split in rows if split == "train"}
    if len(trained) < 2:
        return None
    root = os.path.commonpath([min(files), max(files)])
    names = {file: os.path.relpath(file, root) for file in {*files}}
    people = {
        x: int(found[1]) for x, name in names.items() if (found := NUMBERED_PERSON.search(name))
    }
    by_class = Counter(x for x, _ in {(y, people[file]) for file, y in trained if file in people})
    if max(by_class.values(), default=0) > 1:
        return numbered([people.get(file, file) for file in files])
    are_few = statistics.median_low(Counter(label for _, label in trained).values()) < LEAST_GROUPS
    are_shards = all(_SHARD.search(Path(names[file]).stem) for file, _ in trained)
    return None if are_few or are_shards else numbered(files)


def identities(
    groups: Sequence[str | None], paths: Sequence[str], classes: Sequence[Label | None], source: str
) -> UInt64[np.ndarray, "count 3"]:
    """Hashes by which later data is known, whichever of them it shows. A missing one is 0.

    They are of the stated group, of a person such as patient_07 within the class, and of that
    person in any class, unless each class counts its own people.
    """
    # Unlike commonpath, this takes relative paths too, and a source that is no path.
    ends = [f"{source}/", min(paths, default=""), max(paths, default="")]
    root = os.path.commonprefix(ends).rfind("/")  # noqa: RUF071

    def person(group: str | None, path: str, own: Words) -> str:
        found = NUMBERED_PERSON.search(path, root + 1)
        if group and not (found and _NUMBER.fullmatch(group) and _number(group) == int(found[1])):
            # An ID that says more, such as its site, or says otherwise, overrules the path.
            found = NUMBERED_PERSON.fullmatch(group)
        word = "".join(filter(str.isalpha, found[0].lower())) if found else ""
        is_class = word in map(str.lower, own)  # as in person/person_01.png
        return f"{word}{int(found[1])}" if found and not is_class else ""

    names = [*map(names_in, classes)]
    people = [*map(person, groups, paths or [""] * len(groups), names)]
    in_class = [x and "/".join([*own, x]) for own, x in zip(names, people, strict=True)]
    known = {("/".join(own), x) for own, x in zip(names, people, strict=True) if x}
    anywhere = [""] * len(people) if _restart_in_each_class(known, share=0) else people
    return np.stack([*map(group_hashes, (groups, in_class, anywhere))], 1)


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
        words = tuple(_WORDS.findall(name))
        inner = tuple(x for x in folders[folder] if x != label.lower())
        found = NUMBERED_PERSON.search(f"{folder}/{file}")
        if not (found or any(inner) or "case" in label.lower()):  # a weaker word than "patient"
            found = _LATER_CASE.search(name)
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


def _by_leading_words(
    trained: list[_Clues], held: list[_Clues], is_later: bool
) -> tuple[Keys, Keys]:
    """Keys by folders, or else by names. A held-out image has a key only if training shares it."""
    for are_names in (False, True):
        words = [(x.label, x.name if are_names else x.folders) for x in (*trained, *held)]
        by_class = defaultdict(list)
        for label, each in words[: len(trained)]:
            by_class[label].append(each)
        depths = {label: _depth(each, are_names) for label, each in by_class.items()}
        if is_later and (usual := max(depths.values())):  # no split is drawn, so few groups do
            depths |= {
                x: usual for x, y in by_class.items() if not depths[x] and _are_few_ids(y, usual)
            }
        pairs = [(x, y[: depths[x]] if depths.get(x) else at) for at, (x, y) in enumerate(words)]
        known, keys = {*pairs[: len(trained)]}, [key for _, key in pairs[: len(trained)]]
        restarts = _restart_in_each_class(x for x in pairs if isinstance(x[1], tuple))
        homes = {(label * restarts, key): key for label, key in known if key}
        shared = [homes.get((label * restarts, key)) for label, key in pairs[len(trained) :]]
        if are_names and len(known) < len(trained):
            shared = _convincing(trained, keys, held, shared)
            return _without_counters(trained, keys) if restarts else keys, shared
        if not are_names and (len(known) < len(trained) or any(shared)):
            return keys, shared
    return [*range(len(trained))], [None] * len(held)


def _without_counters(trained: list[_Clues], keys: Keys) -> Keys:
    """Keeps cat/7.png apart from dog/7.png, as they would be if no other name had a group."""
    sizes = Counter(zip((x.label for x in trained), keys, strict=True))
    return [
        at if key == x.name and "".join(x.name).isdigit() and sizes[x.label, key] == 1 else key
        for at, (x, key) in enumerate(zip(trained, keys, strict=True))
    ]


def _restart_in_each_class(pairs: Iterable[tuple[str, Hashable]], share: float = 0.5) -> bool:
    """Whether each class may count its own groups. If so, equal IDs of two classes mean nothing.

    Many IDs must recur, and over this `share` of the classes must start at 0 or 1.
    """
    by_class = defaultdict(set)
    for label, key in pairs:
        by_class[label].add(key)
    counts = [*map(len, by_class.values())]
    recurring = sum(counts) - len(set().union(*by_class.values()))
    starts = [min(map(_number, keys)) for keys in by_class.values()]
    are_counted = sum(x <= 1 for x in starts) > share * len(starts)
    return 2 * recurring >= min(counts, default=1) and are_counted


def _number(key: Hashable) -> float:
    """The last number in an ID, or infinity if it has none."""
    numbers = re.findall(r"\d+", str(key))
    return float(numbers[-1]) if numbers else math.inf


def _depth(words: list[Words], are_names: bool) -> int:
    """How many leading words divide a class into enough groups, or 0 if no number does."""
    for depth in range(1, max(map(len, words)) + 1):
        sizes = Counter(each[:depth] for each in words).values()
        # Many names that start with "img", beside a few unique ones, do not form groups.
        is_family = 3 * max(sizes) > len(words) and sum(x > 1 for x in sizes) < LEAST_GROUPS
        if len(sizes) >= LEAST_GROUPS and not (are_names and is_family):
            return depth
    return 0


def _are_few_ids(words: list[Words], depth: int) -> bool:
    """Whether the leading words are a few numbered IDs."""
    keys = {each[:depth] for each in words}
    return 1 < len(keys) < LEAST_GROUPS and math.inf not in map(_number, keys)


def _convincing(trained: list[_Clues], keys: Keys, held: list[_Clues], shared: Keys) -> Keys:
    """The `shared` keys, if they seem to name patients or objects, and do not match by chance."""
    ids = defaultdict(dict)  # by class, each name's key
    for clues, key in zip(trained, keys, strict=True):
        ids[clues.label][clues.name] = key
    labels = {x.label for x, key in zip(held, shared, strict=True) if key}
    forms = {x: {*map(_form, ids[x])} for x in labels & ids.keys() if _are_ids(ids[x])}
    shared = [
        key if x.label in forms and (x.name == key or _form(x.name) in forms[x.label]) else None
        for x, key in zip(held, shared, strict=True)
    ]
    found = [(x, key) for x, key in zip(held, shared, strict=True) if key]
    is_chance = 20 * len(found) < len(held) or _is_numbered_afresh(found, ids)
    return [None] * len(held) if is_chance else shared


def _is_numbered_afresh(
    found: list[tuple[_Clues, Hashable]], ids: Mapping[str, Mapping[Words, Words]]
) -> bool:
    """Whether held-out images only repeat the names of each class's first few training groups."""
    repeats = sum(x.name == key or x.name in ids[x.label] for x, key in found)
    shared = {(x.label, key) for x, key in found}
    last = dict(sorted((label, _number(key)) for label, key in shared))
    others = {(label, key) for label in last for key in ids[label].values()} - shared
    are_first = bool(others) and all(_number(key) > last[label] for label, key in others)
    return 2 * repeats >= len(found) and are_first


def _are_ids(ids: Mapping[Words, Words]) -> bool:
    """Tells the IDs in a class's names from random names, and from sources, years or breeds."""
    names, keys = ids.keys(), ids.values()
    sizes = Counter(keys).values()
    is_numbered = 10 * sum(any(_form(key)) for key in keys) >= 9 * len(keys)
    forms = Counter(map(_form, keys if is_numbered else names))
    is_regular = 10 * max(forms.values()) >= 9 * len(keys)
    are_grouped = 2 * sum(size for size in sizes if size > 1) > len(keys)
    are_kinds = max(sizes) > _LARGE_GROUP and not (is_numbered and len(sizes) >= _MANY_GROUPS)
    return is_regular and are_grouped and not are_kinds


def _form(words: Words) -> tuple[bool, ...]:
    return tuple(not word.isalpha() for word in words)
