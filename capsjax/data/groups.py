"""Which examples belong together, so that no split divides them."""

import itertools
import os
import re
import statistics
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
from jaxtyping import Int

from capsjax.data.images.portable import kind_of, read_dicom
from capsjax.data.source import Label

Groups = Int[np.ndarray, " count"]
Words = tuple[str, ...]

LEAST_GROUPS = 5  # per class; fewer are more likely to be subtypes or sites than patients
_WHO, _ID = "patient|subject|person|participant|speaker", "u?id|idx|identifier|no|nr|num|number"
_PERSON = rf"(id)?({_WHO})(code|name|index|key)?|.*({_WHO}|subj)({_ID})|patients|mrn"
_OTHER = "group|case|lesion|study|series|session|slide|track|video|k?fold"
is_person_heading = re.compile(_PERSON).fullmatch
is_group_heading = re.compile(rf"{_PERSON}|({_OTHER})({_ID}|code|name|instanceuid)?").fullmatch
_PERSON_IN_PATH = re.compile(rf"(?<![a-z])(?:{_WHO}|pat|subj?)[ _.#-]*(\d+)", re.IGNORECASE)
_WORDS = re.compile(r"[^\W\d_]+|\d+")
_HASH = re.compile(r"[\da-f]{8,}")  # a file name that is a hash, whose prefix means nothing


def group_column(columns: dict[str, list[str]], labels: Sequence[Hashable]) -> str | None:
    """The heading of the column to group by: a person's ID, or else the coarsest grouping."""
    found = {}
    for heading, cells in columns.items():
        by_class = Counter(label for label, _ in set(zip(labels, cells, strict=True)))
        counts = by_class.values()  # a rare class may have few groups, but a class's own ID has one
        is_varied = max(counts) >= LEAST_GROUPS and statistics.median_low(counts) > 1
        is_id = heading.endswith("id") and is_varied
        is_named, distinct = is_group_heading(heading), len({*cells} - {""})
        if (is_named and distinct > 1) or (is_id and distinct < len(cells)):
            is_person, is_few = is_person_heading(heading), distinct < LEAST_GROUPS
            found[heading] = (not is_person, is_few, not is_named, distinct + cells.count(""))
    if not found:
        return None
    own = columns[best := min(found, key=found.__getitem__)]
    # A coarser column, such as a family ID, is better if it never divides a person.
    wider = [
        heading
        for heading, (_, is_few, is_unnamed, _) in found.items()
        if not (is_few or is_unnamed or divides(columns[heading], own))
    ]
    return min([best, *wider], key=lambda heading: found[heading][-1])


def divides(groups: Sequence[Hashable], people: Sequence[Hashable]) -> bool:
    """Whether any one person is in several groups."""
    known = {pair for pair in zip(groups, people, strict=True) if pair[1] is not None}
    return len(known) > len({person for _, person in known})


def with_patients(groups: list[str | None], paths: Sequence[str]) -> list[str | None]:
    """The groups, or the patients of DICOM files if the groups would divide one of them."""
    patients = dicom_patients(paths)
    if not any(groups):
        return patients
    is_finer = len(set(patients)) >= LEAST_GROUPS and divides(numbered(groups).tolist(), patients)
    return patients if is_finer else groups


def dicom_patients(paths: Sequence[str]) -> list[str | None]:
    """Each file's DICOM PatientID, or [] if all are equal, as an anonymiser may make them."""
    patients = [
        str(read_dicom(path, stop_before_pixels=True).get("PatientID", "")) or None
        if not path.lower().endswith((".jpg", ".jpeg", ".png")) and kind_of(path) == "dicom"
        else None
        for path in paths
    ]
    return patients if len({*patients} - {None}) > 1 else []


def groups_in_paths(paths: Sequence[str], classes: Sequence[Label | None]) -> Groups | None:
    """Infers groups from the paths. They never divide a numbered person, such as patient_07."""
    labels = [label if isinstance(label, str) else "" for label in classes]
    # The first and last paths in sorted order have the same common root as all the paths.
    root = len(os.path.commonpath([min(paths), max(paths)]))
    paths = [path[root:] for path in paths]
    groups = _by_leading_words(paths, labels)
    people = [found and int(found[1]) for found in map(_PERSON_IN_PATH.search, paths)]
    by_class = Counter(x for x, y in set(zip(labels, people, strict=True)) if y is not None)
    if max(by_class.values(), default=0) < LEAST_GROUPS:
        return groups
    own = range(len(paths)) if groups is None else groups.tolist()
    if not divides(own, people):
        return groups
    return numbered([(x,) if y is None else y for x, y in zip(own, people, strict=True)])


def _by_leading_words(paths: Sequence[str], labels: Sequence[str]) -> Groups | None:
    """By the folders inside a class, or else by the first words of the file names."""
    folders, names = [], []
    for path, label in zip(paths, labels, strict=True):
        *above, name = path.lower().split("/")
        folders.append(tuple(part for part in above if part != label.lower()))
        name = name.rpartition(".")[0].removeprefix(label.lower() if label.isalpha() else "")
        names.append((name,) if _HASH.fullmatch(name) else tuple(_WORDS.findall(name)))
    for words, are_names in ((folders, False), (names, True)):
        by_class: dict[str, list[Words]] = {}
        for each, label in zip(words, labels, strict=True):
            by_class.setdefault(label, []).append(each)
        depths = {label: _depth(each, are_names) for label, each in by_class.items()}
        keys = [
            each[: depths[label]] if depths[label] else (path,)
            for each, label, path in zip(words, labels, paths, strict=True)
        ]
        if len(set(zip(keys, labels, strict=True))) < len(paths):
            return numbered(keys)
    return None


def _depth(words: list[Words], are_names: bool) -> int:
    """How many leading words divide a class into enough groups, or 0 if no number does."""
    for depth in range(1, max(map(len, words)) + 1):
        sizes = Counter(each[:depth] for each in words).values()
        # Many names that start with "img", beside a few unique ones, do not form groups.
        is_family = 3 * max(sizes) > len(words) and sum(x > 1 for x in sizes) < LEAST_GROUPS
        if len(sizes) >= LEAST_GROUPS and not (are_names and is_family):
            return depth
    return 0


def numbered(groups: Sequence[Hashable], *, by_name: bool = False) -> Groups:
    """Numbers the groups by name or by first appearance. Stored runs' splits rely on the order."""
    keys = [object() if group is None else group for group in groups]
    names = sorted(set(keys), key=str) if by_name and None not in groups else dict.fromkeys(keys)
    numbers = dict(zip(names, itertools.count()))
    return np.array([numbers[key] for key in keys], np.int64)


def with_copies(groups: Groups | None, hashes: np.ndarray) -> Groups | None:
    """Joins the groups that share an image."""
    _, first, copy_of = np.unique(hashes, return_index=True, return_inverse=True)
    if groups is None or len(first) == len(hashes):
        return groups
    from scipy.sparse import coo_array, csgraph  # slow to import

    links = coo_array(
        (np.ones(len(groups)), (groups, groups[first][copy_of])), (groups.max() + 1,) * 2
    )
    return csgraph.connected_components(links, directed=False)[1][groups]
