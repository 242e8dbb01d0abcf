"""Which examples belong together, so that no split divides them."""

import hashlib
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
from jaxtyping import Int, UInt64

from capsjax.config.schema import NONE
from capsjax.data.images.portable import kind_of, read_dicom
from capsjax.data.questions import Unclear

Groups = Int[np.ndarray, " count"]

PER_SPLIT = "per_split"  # as data.group_column: the groups of different splits are unrelated
LEAST_GROUPS = 5  # per class; fewer are more likely to be subtypes or sites than patients
_WHO, _ID = "patient|subject|person|participant|speaker", "u?id|idx|identifier|no|nr|num|number"
_ANYONE = f"{_WHO}|subj|donor|volunteer"
_PERSON = rf"(id)?({_ANYONE})(code|name|index|key|id.+)?|.*({_ANYONE})({_ID})|patients|mrn"
_IDLE_ZEROS = re.compile(r"(?<![\d.])0+(?=\d)|\.0*$")
FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")
_OTHER = "group|case|lesion|study|series|session|slide|track|video|k?fold"
_COUNTER = re.compile("k?fold|session|series|track")  # their numbers recur in unrelated data
# These may name whose example it is, but also its annotator, or a measurement.
_OWNER = "user|animal|mouse|rat|writer|signer|actor|driver|individual"
is_owner_heading = re.compile(rf"({_OWNER})({_ID}|name)?").fullmatch
is_person_heading = re.compile(_PERSON).fullmatch
is_group_heading = re.compile(rf"{_PERSON}|({_OTHER})({_ID}|code|name|instanceuid)?").fullmatch
NUMBERED_PERSON = re.compile(rf"(?<![a-z])(?:{_WHO}|pat|subj?)[ _.#-]*(\d+)", re.IGNORECASE)


def group_column(
    columns: dict[str, list[str]], labels: Sequence[Hashable], *, may_ask: bool = True
) -> str | None:
    """The heading of the column to group by: a person's ID, or else the coarsest grouping."""
    found, doubtful = {}, []
    for heading, cells in columns.items():
        by_class = Counter(label for label, _ in set(zip(labels, cells, strict=True)))
        counts = by_class.values()  # a rare class may have few groups, but a class's own ID has one
        is_varied = max(counts) >= LEAST_GROUPS and statistics.median_low(counts) > 1
        may_own = is_varied and _may_be_owners(heading, cells)
        is_id = (is_varied and heading.endswith("id")) or (may_own and _look_like_ids(cells))
        is_named, distinct = is_group_heading(heading), len({*cells} - {""})
        if (is_named and distinct > 1) or (is_id and distinct < len(cells)):
            is_person, is_few = is_person_heading(heading), distinct < LEAST_GROUPS
            found[heading] = (not is_person, is_few, not is_named, distinct + cells.count(""))
        elif may_own and 2 * distinct <= len(cells):
            doubtful.append(heading)
    best = _coarsest(columns, found)
    if not may_ask or (best and is_person_heading(best)):
        return best
    for owner in (*filter(is_owner_heading, found), *doubtful):
        readings = {f"each {x}": {"group_column": x} for x in (owner, best) if x}
        if best and _recurs_for_all(columns[best], columns[owner]):
            raise Unclear(f"Every {owner} has the same {best}. Which must stay whole?", readings)
        if owner in doubtful and not (best and divides(columns[owner], columns[best])):
            cause = f"Does {owner!r} say whose example it is? Then no split may divide a {owner}."
            raise Unclear(cause, readings | ({} if best else {"no groups": {"group_column": NONE}}))
    return best


def _coarsest(columns: dict[str, list[str]], found: dict[str, tuple[int, ...]]) -> str | None:
    """`found` ranks each heading by (is no person, has few groups, has no usual name, groups)."""
    if not found:
        return None
    own = columns[best := min(found, key=found.__getitem__)]
    # A coarser column is better if it never divides a group. A scanner's ID does not beat a person.
    has_people = is_person_heading(best) and len({*own}) < len(own)
    wider = [
        heading
        for heading, (_, is_few, is_unnamed, _) in found.items()
        if not (is_few or (is_unnamed and has_people)) and not divides(columns[heading], own)
    ]
    return min([best, *wider], key=lambda heading: found[heading][-1])


def _may_be_owners(heading: str, cells: list[str]) -> bool:
    """Rules out a main annotator, a few species, and fractional measurements."""
    if not is_owner_heading(heading) or 3 * max((sizes := Counter(cells)).values()) > len(cells):
        return False
    is_species = heading == "animal" and all(name.isalpha() for name in sizes if name)
    return _look_like_ids(cells) or not (is_species or any(map(FRACTION.fullmatch, sizes)))


def _look_like_ids(cells: list[str]) -> bool:
    """Many names, names with numbers, or numbers that come in runs, as measurements do not."""
    names = {*cells} - {""}
    if all(map(str.isalpha, names)):
        return len(names) >= 2 * LEAST_GROUPS
    runs = len([*itertools.groupby(cells)])
    return any(name[0].isalpha() for name in names) or 2 * runs <= len(cells)


def _recurs_for_all(cells: list[str], owners: list[str]) -> bool:
    """Whether nearly every owner has one of the values, as each user has a session 1."""
    shared = Counter(cell for cell, _ in {*zip(cells, owners, strict=True)} if cell)
    return max(shared.values()) >= 0.9 * len({*owners})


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


def numbered(groups: Sequence[Hashable], *, by_name: bool = False) -> Groups:
    """Numbers the groups by name or by first appearance. Stored runs' splits rely on the order."""
    first = {}  # by an ID's plain form, its first spelling
    same = {x: first.setdefault(_plain_id(x), x) for x in dict.fromkeys(groups)}
    keys = [object() if group is None else same[group] for group in groups]
    names = sorted(set(keys), key=str) if by_name and None not in groups else dict.fromkeys(keys)
    numbers = dict(zip(names, itertools.count()))
    return np.array([numbers[key] for key in keys], np.int64)


def group_name(heading: str, cell: str) -> str:
    """A cell of a column of groups. A counter says what it counts, as in "fold 3"."""
    counter = _COUNTER.match(heading)
    return f"{counter[0]} {cell}" if counter and cell else cell


def group_hashes(groups: Sequence[str | None]) -> UInt64[np.ndarray, " count"]:
    """Hashes of the groups' IDs, by which later data is known. A counter is no ID, and gets 0."""
    ids = (x for x in {*groups} if x and not _COUNTER.fullmatch(x.partition(" ")[0]))
    digests = {x: hashlib.sha256(ascii(_plain_id(x)).encode()).digest()[:8] for x in ids}
    return np.array([int.from_bytes(digests.get(x or "", b"")) for x in groups], np.uint64)


def _plain_id(group: Hashable) -> Hashable:
    """007, 7 and 7.0 are one ID, and so are P07 and p7."""
    return _IDLE_ZEROS.sub("", group).lower() if isinstance(group, str) else group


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
