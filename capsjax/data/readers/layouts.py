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
from capsjax.data.groups import LEAST_GROUPS
from capsjax.data.images.formats import PictureFormat
from capsjax.data.images.portable import decoded
from capsjax.data.questions import Unclear
from capsjax.data.source import split_and_rest, split_of
from capsjax.errors import first_few

Folder = tuple[str, ...]
Doubt = tuple[str, dict[str, str]]  # the cause, and the pattern for each reading

MASK_WORD = re.compile("mask|label|annot|seg|gt|truth")


def folder_of(path: str) -> Folder:
    """The folder names above a file. A repeated split folder, as in train/train, counts once."""
    names = [name for name in path.split("/")[:-1] if name]
    return tuple(
        x for above, x in itertools.pairwise(["", *names]) if x != above or not split_of(x)
    )


def folders_of(paths: Iterable[str]) -> set[Folder]:
    return set(map(folder_of, {path[: path.rfind("/") + 1] for path in paths}))


def split_level(folders: set[Folder]) -> int | None:
    """The depth of the split folders, if any. Splits have parallel names or the same subfolders."""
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
    """Asks the user if another layout than `roles` fits. `banned` is appended to each pattern."""
    at, own = roles.index("{class}"), pattern_of(roles)
    classes = sorted({x[at] for x in folders_of(paths) if len(x) > at})
    word = _mask_word(root, paths, classes)
    folders = folders_of(x for x in paths if not (word and word in f"/{x.lower()}"))
    masks = f" Files with {word!r} in their path look like masks." if word else ""
    masks += " To predict masks, use --config=segment." * bool(word)
    tests = (_stray_split, _initials, _recurring)
    doubts = (test(root, folders, roles) for test in tests)
    if doubt := next(filter(None, doubts), None):
        cause, readings = doubt
        if roles[-1] == "{class}" and len(deepest := max(sorted(folders), key=len)) > at + 1:
            meaning = f"a class for each innermost folder, such as {'/'.join(deepest[at:])}"
            readings[meaning] = pattern_of([*roles[:at], "{classes}"])
        if own not in readings.values():
            readings[f"the classes {first_few(classes, 3)}"] = own
        patterns = {meaning: f"{x} !{word}" if word else x for meaning, x in readings.items()}
    elif word:
        cause = f"{root} holds two kinds of image."
        patterns = {"leaving out the masks": f"{own} !{word}", "training on the masks too": own}
    else:
        return
    keys = {meaning: {"pattern": pattern + banned} for meaning, pattern in patterns.items()}
    raise Unclear(f"{cause}{masks} data.pattern can state any layout.", keys)


def _stray_split(root: Path, folders: set[Folder], roles: list[str]) -> Doubt | None:
    for folder in sorted(folders):
        for depth, name in enumerate(folder):
            # "train" alone may be a vehicle.
            is_held_out = SPLIT_NAMES.get(name.lower(), "train") != "train"
            holds_classes = split_of(name) and depth == roles.index("{class}") < len(folder) - 1
            if (is_held_out or holds_classes) and roles[depth : depth + 1] != ["{split}"]:
                above = ["{split}" if x == "{class}" else x for x in roles]
                readings = {"splits": pattern_of([*above, "{class}"])} if holds_classes else {}
                readings["leaving it out"] = f"{pattern_of(roles)} !/{name}/"
                return f"{root.joinpath(*folder[: depth + 1])} is named like a split.", readings
    return None


def _initials(root: Path, folders: set[Folder], roles: list[str]) -> Doubt | None:
    """a/abbey, a/airport, b/bakery: the outer folders may be only an index of the inner ones."""
    pairs = [x[roles.index("{class}") :][:2] for x in folders]
    if all(len(x) == 2 and x[0].lower() == x[1][0].lower() for x in pairs):
        return f"The folders in {root} are sorted by their initials.", {}
    return None


def _recurring(root: Path, folders: set[Folder], roles: list[str]) -> Doubt | None:
    """Doubts the layout if names recur inside several class folders: they may be the classes."""
    at = roles.index("{class}")
    for level in range(len(roles), max(map(len, folders))):
        pairs = {(x[at], x[level]) for x in folders if len(x) > level}
        if len(inner := sorted({name for _, name in pairs})) > 1:
            break
    else:
        return None
    outer = sorted({x[at] for x in folders if len(x) > at})
    if len(pairs) < 1.5 * len(inner) and len({*inner} & {*outer}) < 2:
        return None
    roles, named = [*roles, *["*"] * (level - len(roles))], f"the classes {first_few(inner, 3)}"

    def pattern(above: str, below: str) -> str:
        return pattern_of([*roles[:at], above, *roles[at + 1 :], below])

    # A few outer folders may be versions of the same images, which only file names can group.
    readings = {f"{named}, pooled": pattern("*", "{class}")} if len(outer) < LEAST_GROUPS else {}
    readings[f"{named} in groups"] = pattern("{group}", "{class}")
    if len(outer) <= 3 and "{split}" not in roles:
        readings[f"{named} in splits"] = pattern("{split}", "{class}")
    if {*inner} & {*outer}:
        readings["only the images directly in the outer folders"] = pattern_of(roles)[:-1]
    readings[f"the classes {first_few(outer, 3)}"] = pattern_of(roles)
    readings["the outer classes, with the inner folders as groups"] = pattern("{class}", "{group}")
    for name in inner if len(inner) <= min(3, len(outer)) else ():
        readings[f"only the images in {name}"] = pattern("{class}", glob.escape(name))
    for name in outer if len(outer) <= 3 and len(outer) < len(inner) else ():
        readings[f"the inner classes of {name} alone"] = pattern(glob.escape(name), "{class}")
    return (
        f"The names {first_few(inner, 3)} recur inside {first_few(outer, 3)} of {root}.",
        readings,
    )


def _mask_word(root: Path, files: Sequence[str], classes: Sequence[str]) -> str | None:
    """A word in many paths whose images, unlike the others, look like masks; or None."""
    paths = [files[int(row)] for row in sample_rows(len(files), 2000)]
    words = Counter(x for path in paths for x in {*re.findall(r".[^\W\d_]+", f"/{path.lower()}")})
    of_classes = "/" + "/".join(classes).lower()

    def are_flat(word: str, is_in: bool) -> Iterable[bool]:
        chosen = [path for path in paths if (word in f"/{path.lower()}") == is_in]
        return (is_mask(root / path) for path in chosen[:: len(chosen) // 6 + 1])

    for word, count in words.most_common(12):
        is_likely = len(paths) / 20 < count < 0.9 * len(paths)
        is_class = word[1:] in of_classes and not MASK_WORD.search(word)
        is_flat = is_likely and not is_class and all(are_flat(word, True))
        if is_flat and np.mean([*are_flat(word, False)] or 1) < 0.5:
            return word
    return None


def is_mask(path: Path) -> bool:
    """Whether an image has only a few flat colours. Coarse bins allow for JPEG's smeared edges."""
    with suppress(Exception):  # a broken file is named later
        values = np.atleast_3d(decoded(path, PictureFormat(64, 64, 1))).sum(-1, float)
        counts = np.histogram(values, 64)[0]
        return bool(np.sort(counts)[-6:].sum() > 0.95 * values.size and values.size > 36)
    return False
