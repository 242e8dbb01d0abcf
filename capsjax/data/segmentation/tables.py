"""Reads groups and splits from the tables and lists beside the images."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from capsjax.config.schema import NONE, DataConfig
from capsjax.data.dataset import SPLITS
from capsjax.data.groups import group_column, group_name, is_group_heading, is_person_heading
from capsjax.data.images.finding import plain_name, stem_of
from capsjax.data.questions import Unclear
from capsjax.data.readers.cells import TABLE_ENDINGS, clean, is_image_name, key_of, read_cells
from capsjax.data.readers.sheets import HEADINGS
from capsjax.data.source import split_and_rest, split_of
from capsjax.errors import CapsjaxError, first_few, unknown

Stated = dict[str, str]  # a group or a split, by image path
Rows = list[Sequence[str]]  # the images that each row names
Name = tuple[str, ...]  # folders and a stem

_IMAGE_HEADING = re.compile(r"(image|img|picture|file)(id|name|path|file|filename)?|name|path")
_LIST_WORD = re.compile(r"(list|id|name|file|img|case|patient|subject|split|fold|vol|slice)s?")


class Names(NamedTuple):
    """The images for each name that a row may use.

    Attributes:
        exact: by an image's name, or a patient folder's.
        loose: without leading zeros, and also by a name's first words or by the mask's name.
    """

    exact: dict[Name, list[str]]
    loose: dict[Name, list[str]]


class Column(NamedTuple):
    """A column that names images. Of several, the one of the highest `rank` is believed."""

    rows: Rows
    headings: list[str]
    rank: tuple[bool, ...]  # file endings, more than a word, an image's heading, any heading, exact
    distinct: int


def groups_and_splits(
    root: Path,
    masks: Mapping[str, Sequence[str]],
    folders: Mapping[str, str],
    others: Sequence[str],
    config: DataConfig,
) -> tuple[Stated, Stated]:
    """Each image's group and split, from top-level tables and from lists such as val.txt.

    `masks` has each image's mask, followed by the files of any modalities. `folders` has the split
    that each image's path states, also for images without masks.
    """
    stems = {*map(stem_of, map(os.path.basename, masks))}  # to skip per-image notes
    tables = [Path(x) for x in others if x.lower().endswith(TABLE_ENDINGS)]
    lists = [x for x in tables if split_of(x.stem) in SPLITS and x.stem.count("_") < 3]
    lists = [x for x in lists if x.stem not in stems or x.parent == root]
    tables = [x for x in tables if x.stem not in stems]
    paths = dict.fromkeys([*[x for x in tables if x.parent == root], *lists])
    names = _names(root, masks if paths else {})
    groups, splits, headings, unmatched = {}, {}, [], {}
    for path in paths:
        cells = _cells(path, config)
        # The cells of a file such as val_loss.csv are no shortened names.
        rows, columns = _columns(path, cells, names, path not in lists or _is_list(path))
        unmatched |= {path: cells} if cells and not rows else {}
        headings += columns
        if config.group_column != NONE:
            key = key_of(config.group_column) or _usual_group(columns, len(rows))
            named = [group_name(key, cell) for cell in columns.get(key, ())]
            _add(groups, rows, named, path, "group_column")
        if config.split_column != NONE:
            named = [split_of(path.stem) or ""] * len(rows) if path in lists else ()
            _add(splits, rows, _splits(columns, path, config) or named, path, "split_column")
    for key in ("group_column", "split_column"):
        if (given := getattr(config, key)) not in ("", NONE) and key_of(given) not in headings:
            error = unknown(f"data.{key}", given, headings)
            raise CapsjaxError(f"{error} It heads a column of a table in {root} that names images.")
    # Once one list has matched, another that matches nothing names images that are not here.
    known = {*SPLITS} if splits else {"train", *(folders[image] for image in masks)}
    for path, cells in unmatched.items():
        if lost := _lost(path, cells, known, bool(groups), config):
            everyone = _names(root, {image: masks.get(image, [image]) for image in folders})
            if not _columns(path, cells, everyone, True)[0]:
                ban = "!/" + re.sub(r"\s", "?", glob.escape(str(path.relative_to(root))))
                raise Unclear(
                    f"{path} states {lost}, but names none of the images, such as "
                    f"{os.path.relpath(min(masks), root)}. List them by name, under a heading "
                    "such as 'image' if there are several columns.",
                    {"ignoring that file": {"pattern": f"{config.pattern} {ban}".strip()}},
                )
    return groups, splits


def _is_list(path: Path) -> bool:
    """Whether the file's name, like test.txt or val_ids.csv, says only that it lists a split."""
    split, rest = split_and_rest(path.stem)
    return split in SPLITS and all(map(_LIST_WORD.fullmatch, rest))


def _lost(
    path: Path, cells: list[list[str]], known: set[str], has_groups: bool, config: DataConfig
) -> str:
    """What a file plainly states beyond the `known` splits: "splits", "patients" or nothing."""
    above = _headings(cells)
    below = zip(*cells[cells.index(above) + 1 :], strict=True)
    columns = {key_of(x): [*filter(None, own)] for x, own in zip(above, below, strict=False)}
    if columns.keys() & {"epoch", "step", "loss", "count", "model", "dice"}:  # a log or a tally
        return ""
    # A summary has one row for each split or patient, and so assigns nothing.
    columns = {key: own for key, own in columns.items() if len({*own}) < len(own)}
    if config.split_column != NONE:
        named = _splits(columns, path, config) or [split_of(path.stem)] * _is_list(path)
        if {*named} - known:
            return "splits"
    has_people = any(map(is_person_heading, columns))
    return "patients" * (has_people and not has_groups and config.group_column != NONE)


def _add(stated: Stated, rows: Rows, cells: Iterable[str], path: Path, key: str) -> None:
    for images, cell in zip(rows, cells, strict=False):
        for image in images if cell else ():
            if stated.setdefault(image, cell) != cell:
                raise Unclear(
                    f"{image} is listed under {stated[image]!r} and, in {path}, under {cell!r}. If "
                    "names recur, list the paths.",
                    {f"no stated {key.removesuffix('_column')}s": {key: NONE}},
                )


def _usual_group(columns: dict[str, list[str]], rows: int) -> str:
    scans = (x for x in columns if re.fullmatch("(scan|volume)(id)?", x))
    return group_column(columns, [""] * rows) or next(scans, "")


def _splits(columns: dict[str, list[str]], path: Path, config: DataConfig) -> list[str]:
    """Each row's split, from a column found by its heading or by cells that all name splits."""
    for key, cells in columns.items():
        named = {cell: split_of(cell) for cell in cells if cell}
        is_usual = any(named.values()) and (key in HEADINGS["split"] or all(named.values()))
        if key == key_of(config.split_column) or (is_usual and not config.split_column):
            if odd := [cell for cell, split in named.items() if split not in SPLITS]:
                raise Unclear(
                    f"The splits of {path} include {first_few(odd)}. Write train, val or test.",
                    {"no stated splits": {"split_column": NONE}},
                )
            return [named.get(cell) or "" for cell in cells]
    return []


def _endings(path: str) -> list[Name]:
    """Every suffix of a path, from the whole path to the file name, without the extension."""
    *above, name = plain_name(path).lower().replace("\\", "/").split("/")
    return [(*above[start:], stem_of(name)) for start in range(len(above) + 1)]


def _unpadded(name: Name) -> Name:
    """A name as it survives a spreadsheet, which makes 7 or 7.0 of 007."""
    return tuple(re.sub(r"(?<!\d)0+(?=\d)|(?<=\d)\.0$", "", part) for part in name)


def _names(root: Path, masks: Mapping[str, Sequence[str]]) -> Names:
    exact, loose = defaultdict(list), defaultdict(list)
    for image, files in masks.items():
        endings, of_mask, *others = (_endings(os.path.relpath(x, root)) for x in (image, *files))
        own = {*endings, *((x,) for x in endings[0][:-1] if not split_of(x))}.union(*others)
        stem = endings[0][-1]
        starts = [stem[: gap.start()] for gap in re.finditer(r"(?<=[^\W_])[\W_]", stem)]
        # Headings and splits are cells too, and names often start with such a word.
        starts = [
            x
            for x in starts
            if not (x.isalpha() and (split_of(x) or is_group_heading(x) or _is_for_images(x)))
        ]
        for name in own:
            exact[name].append(image)
        for name in {*map(_unpadded, [*own, *of_mask, *((x,) for x in starts)])}:
            loose[name].append(image)
    return Names(*({x: y for x, y in z.items() if len(y) < len(masks)} for z in (exact, loose)))


def _is_for_images(heading: str) -> bool:
    return bool(_IMAGE_HEADING.fullmatch(key_of(heading)))


def _cells(path: Path, config: DataConfig) -> list[list[str]]:
    try:
        cells = [[*map(clean, row)] for row in read_cells(path, config.encoding)]
    except CapsjaxError:
        if path.suffix.lower() == ".txt" and not split_of(path.stem):  # it may be any note
            return []
        raise
    return [row for row in cells if any(row)]


def _headings(rows: list[list[str]]) -> list[str]:
    """The first of the fullest rows. An index column may lack its heading."""
    return max(rows, key=lambda row: sum(map(bool, row[1:])), default=[])


def _column(cells: list[list[str]], at: int, names: Names, shortens: bool) -> Column | None:
    """The column `at`, if it names images. If it `shortens`, a column of IDs may do so loosely."""

    def images(among: dict[Name, list[str]], endings: Iterable[Name]) -> Sequence[str]:
        return next(filter(None, map(among.get, endings)), ())

    own = [row[at] for row in cells]
    endings = {cell: _endings(cell) for cell in {*own}}
    found = {cell: images(names.exact, endings[cell]) for cell in endings}
    taken = {image for row in found.values() for image in row}
    top = key_of(_headings(cells)[at])
    is_id = not top.isalpha() or top.endswith("id") or _is_for_images(top) or is_group_heading(top)
    for cell in endings if shortens and (is_id or len(cells[0]) == 1) else ():
        # Beside whole names, a mere word such as "tile" is a heading.
        if not (found[cell] or (taken and cell.isalpha())):
            loose = images(names.loose, map(_unpadded, endings[cell]))
            found[cell] = [image for image in loose if image not in taken]
    rows = [found[cell] for cell in own]
    if not (lines := [line for line, row in enumerate(rows) if row]):
        return None
    above = _headings(cells[: lines[0]])
    is_index = bool(above) and key_of(above[at]) in ("", "unnamed0", "index")
    if is_index:  # it stands for the images only if it is no row number and nothing else does
        is_count = {*own} >= {*map(str, range(len(own) - cells.index(above) - 1))}
        if is_count or (own[lines[0]].isdigit() and any(map(_is_for_images, above))):
            return None
    has_endings = all(is_image_name(own[line]) for line in lines)
    is_specific = bool(taken) or not any(own[line].isalpha() for line in lines)
    is_headed = bool(above) and _is_for_images(above[at])
    rank = (has_endings, is_specific, is_headed, not is_index, bool(taken))
    return Column(rows, above, rank, len({rows[line][0] for line in lines}))


def _columns(
    path: Path, cells: list[list[str]], names: Names, shortens: bool
) -> tuple[Rows, dict[str, list[str]]]:
    """The images of each row, and the columns by their plain headings."""
    width = len(cells[0]) if cells else 0
    found = {at: x for at in range(width) if (x := _column(cells, at, names, shortens))}
    if not found:
        return [], {}
    most = max(x.distinct for x in found.values())
    found = {at: x for at, x in found.items() if 2 * x.distinct > most}
    best = found[chosen := max(found, key=lambda at: (found[at].rank, found[at].distinct))]
    for at, rival in found.items():
        # A column whose numbers recur, such as an age, only happens to name images.
        is_alike = rival.rank == best.rank and rival.distinct == sum(map(bool, rival.rows))
        pairs = zip(best.rows, rival.rows, strict=True)
        if is_alike and any(x and y and {*x}.isdisjoint(y) for x, y in pairs):
            raise CapsjaxError(
                f"Columns {min(at, chosen) + 1} and {max(at, chosen) + 1} of {path} name different "
                "images. Give only the right one the heading 'image'."
            )
    # Drop the rows for other images, and repeated headings.
    cells = [row for row, own in zip(cells, best.rows, strict=True) if own]
    columns = zip(best.headings, zip(*cells, strict=True), strict=False)
    return [*filter(None, best.rows)], {key_of(name): list(own) for name, own in columns if name}
