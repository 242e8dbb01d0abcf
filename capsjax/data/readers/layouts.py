"""The pattern that a tree of folders suggests, and whether a second one fits it too."""

import glob
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from capsjax.data.dataset import SPLIT_NAMES, sample_rows
from capsjax.data.images.formats import PictureFormat
from capsjax.data.images.portable import decoded
from capsjax.data.questions import Unclear
from capsjax.data.source import split_and_rest, split_of
from capsjax.errors import first_few

Folder = tuple[str, ...]

MASK_WORD = re.compile("mask|label|annot|seg|gt|truth")


def folder_of(path: str) -> Folder:
    """The names above a file. A split's folder inside one of the same name counts once."""
    names = [name for name in path.split("/")[:-1] if name]
    return tuple(
        x for above, x in itertools.pairwise(["", *names]) if x != above or not split_of(x)
    )


def folders_of(paths: Iterable[str]) -> set[Folder]:
    return set(map(folder_of, {path[: path.rfind("/") + 1] for path in paths}))


def split_level(folders: set[Folder]) -> int | None:
    """toy_train and test_tube are classes. Splits are named alike, or hold the same folders."""
    for level in range(max(map(len, folders), default=0)):
        inside: dict[str, set[Folder]] = {}
        for folder in (x for x in folders if len(x) > level):
            inside.setdefault(folder[level], set()).update({folder[level + 1 : level + 2]} - {()})
        spoken = [(*split_and_rest(x), inside[x]) for x in inside if split_of(x)]
        for (one, rest, own), (other, other_rest, theirs) in itertools.combinations(spoken, 2):
            if one != other and (rest == other_rest or own & theirs):
                return level
        is_lone = len(inside) == 1 and all(len(x) > level for x in folders if x)
        if is_lone and min(inside).lower() in SPLIT_NAMES:
            return level
    return None


def suggested_roles(folders: set[Folder]) -> list[str]:
    """For each level of folders: "{split}", "{class}", or "*" for one that only wraps the rest."""
    roles = {}
    if (level := split_level(folders)) is not None:
        roles[level] = "{split}"
        splits = {x: split_of(x[level]) for x in folders if len(x) > level and split_of(x[level])}
        folders = {x for x in splits if splits[x] == "train"} or set(splits)
    levels = [level for level in range(max(map(len, folders), default=0)) if level not in roles]
    several = [at for at in levels if len({x[at] for x in folders if len(x) > at}) > 1]
    roles |= dict.fromkeys(several[:1] or levels[-1:], "{class}")
    return [roles.get(level, "*") for level in range(max(roles, default=-1) + 1)]


def pattern_of(roles: Iterable[str]) -> str:
    return "/".join([*roles, "**"])


def check_one_reading(root: Path, paths: Sequence[str], roles: list[str], banned: str) -> None:
    """Asks where the roles are not the only ones that fit. `banned` ends every pattern."""

    def question(cause: str, readings: dict[str, str]) -> Unclear:
        keys = {meaning: {"pattern": pattern + banned} for meaning, pattern in readings.items()}
        return Unclear(cause, keys)

    at, folders, own = roles.index("{class}"), folders_of(paths), pattern_of(roles)
    below = len(roles)
    classes = sorted({x[at] for x in folders if len(x) > at})
    as_it_is = {f"the classes {first_few(classes, 3)}": own}
    for folder in sorted(folders):
        for depth, name in enumerate(folder):
            # "train" alone may be a vehicle.
            is_held_out = SPLIT_NAMES.get(name.lower(), "train") != "train"
            holds_classes = name.lower() in SPLIT_NAMES and depth == at < len(folder) - 1
            if (is_held_out or holds_classes) and roles[depth : depth + 1] != ["{split}"]:
                above = ["{split}" if x == "{class}" else x for x in roles]
                readings = {"splits": pattern_of([*above, "{class}"])} if holds_classes else {}
                readings["leaving it out"] = f"{own} !/{name}/"
                cause = f"{root.joinpath(*folder[: depth + 1])} is named like a split."
                raise question(cause, readings | as_it_is)
    pairs = {(x[at], x[below]) for x in folders if len(x) > below}
    inner = sorted({name for _, name in pairs})
    if len(inner) > 1 and (len(pairs) >= 1.5 * len(inner) or len({*inner} & {*classes}) > 1):
        named, readings = f"the classes {first_few(inner, 3)}", {}
        for role in ("{group}", "{split}")[: 1 + (len(classes) <= 3 and "{split}" not in roles)]:
            outer = [role if x == "{class}" else x for x in roles]
            readings[f"{named} in {role[1:-1]}s"] = pattern_of([*outer, "{class}"])
        if {*inner} & {*classes}:
            readings["only the images directly in the outer folders"] = own[:-1]
        readings |= as_it_is
        readings[f"{min(as_it_is)}, with the inner folders as groups"] = own[:-2] + "{group}/**"
        for name in inner if len(inner) <= 3 else ():
            readings[f"only the images in {name}"] = pattern_of([*roles, glob.escape(name)])
        cause = f"The names {first_few(inner, 3)} recur inside {first_few(classes, 3)} of {root}."
        raise question(cause, readings)
    if word := _mask_word(root, paths, classes):
        readings = {"leaving them out": f"{own} !{word}", "training on them too": own}
        raise question(
            f"The files of {root} with {word!r} in their path look like masks.", readings
        )


def _mask_word(root: Path, paths: Sequence[str], classes: Sequence[str]) -> str | None:
    """A part of many paths whose images, unlike the others, have only a few flat colours."""
    paths = [paths[row] for row in sample_rows(len(paths), 2000).tolist()]
    words = Counter(x for path in paths for x in {*re.findall(r".[^\W\d_]+", f"/{path.lower()}")})
    of_classes = "/" + "/".join(classes).lower()

    def are_flat(word: str, is_in: bool) -> Iterable[bool]:
        chosen = [path for path in paths if (word in f"/{path.lower()}") == is_in]
        return (_is_flat(root / path) for path in chosen[:: len(chosen) // 6 + 1])

    for word, count in words.most_common(12):
        is_likely = len(paths) / 20 < count < 0.9 * len(paths)
        is_class = word[1:] in of_classes and not MASK_WORD.search(word)
        is_flat = is_likely and not is_class and all(are_flat(word, True))
        if is_flat and np.mean([*are_flat(word, False)] or 1) < 0.5:
            return word
    return None


def _is_flat(path: Path) -> bool:
    """JPEG smears a mask's edges, so a few values and coarse levels are allowed for."""
    with suppress(Exception):  # a broken file is named later
        values = np.atleast_3d(decoded(path, PictureFormat(64, 64, 1))).sum(-1, float)
        counts = np.histogram(values, 64)[0]
        return bool(np.sort(counts)[-6:].sum() > 0.95 * values.size and values.size > 36)
    return False
