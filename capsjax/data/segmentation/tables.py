"""Reads groups and splits from the tables and lists beside the images."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from capsjax.config.schema import NONE, DataConfig
from capsjax.data.dataset import SPLITS
from capsjax.data.groups import group_column
from capsjax.data.images.finding import plain_name, stem_of
from capsjax.data.questions import Unclear
from capsjax.data.readers.cells import TABLE_ENDINGS, clean, read_cells
from capsjax.data.readers.sheets import HEADINGS, key_of
from capsjax.data.source import split_of
from capsjax.errors import CapsjaxError, first_few, unknown

Stated = dict[str, str]  # a group or a split, by image path
Rows = list[Sequence[str]]  # the images that each row names


def groups_and_splits(
    root: Path, images: Sequence[str], others: Sequence[str], config: DataConfig
) -> tuple[Stated, Stated]:
    """Each image's group and split, from top-level tables and from lists such as val.txt."""
    stems = {*map(stem_of, map(os.path.basename, images))}  # to skip per-image notes
    tables = [Path(x) for x in others if x.lower().endswith(TABLE_ENDINGS)]
    lists = [x for x in tables if split_of(x.stem) in SPLITS and x.stem.count("_") < 3]
    lists = [x for x in lists if x.stem not in stems or x.parent == root]
    tables = [x for x in tables if x.stem not in stems]
    names, groups, splits, headings = _names(root, images), {}, {}, []
    for path in dict.fromkeys([*[x for x in tables if x.parent == root], *lists]):
        rows, columns = _columns(path, names, config)
        headings += columns
        if config.group_column != NONE:
            key = key_of(config.group_column) or _usual_group(columns, len(rows))
            _add(groups, rows, columns.get(key, ()), path, "group_column")
        if config.split_column != NONE:
            named = [split_of(path.stem) or ""] * len(rows) if path in lists else ()
            _add(splits, rows, _splits(columns, path, config) or named, path, "split_column")
    for key in ("group_column", "split_column"):
        if (given := getattr(config, key)) not in ("", NONE) and key_of(given) not in headings:
            error = unknown(f"data.{key}", given, headings)
            raise CapsjaxError(f"{error} It heads a column of a table in {root} that names images.")
    return groups, splits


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


def _endings(path: str) -> list[tuple[str, ...]]:
    """Every suffix of a path, from the whole path to the file name, without the extension."""
    *above, name = plain_name(path).lower().replace("\\", "/").split("/")
    return [(*above[start:], stem_of(name)) for start in range(len(above) + 1)]


def _names(root: Path, images: Sequence[str]) -> dict[tuple[str, ...], list[str]]:
    """The images for each name that a row may use: an image's, or a patient folder's."""
    names = defaultdict(list)
    for image in images:
        endings = _endings(str(Path(image).relative_to(root)))
        folders = [(x,) for x in endings[0][:-1] if not split_of(x)]
        for name in {*endings, *folders}:
            names[name].append(image)
    return {name: own for name, own in names.items() if len(own) < len(images)}


def _columns(
    path: Path, names: Mapping[tuple[str, ...], list[str]], config: DataConfig
) -> tuple[Rows, dict[str, list[str]]]:
    """The images of each row, and the columns by their plain headings."""
    try:
        cells = [[*map(clean, row)] for row in read_cells(path, config.encoding)]
    except CapsjaxError:
        if path.suffix.lower() == ".txt" and not split_of(path.stem):  # it may be any note
            return [], {}
        raise

    def images(cell: str) -> Sequence[str]:
        return next(filter(None, map(names.get, _endings(cell))), ())

    cells = [row for row in cells if any(row)]
    named = ([*map(images, column)] for column in zip(*cells, strict=True))
    rows = max(named, key=lambda column: len({x[0] for x in column if x}), default=[])
    if (first := next((at for at, row in enumerate(rows) if row), None)) is None:
        return [], {}
    above = max(cells[:first], key=lambda row: sum(map(bool, row)), default=[])
    # Drop the rows for other images, and repeated headings.
    cells = [row for row, own in zip(cells, rows, strict=True) if own]
    columns = zip(above, zip(*cells, strict=True), strict=False)
    return [*filter(None, rows)], {key_of(name): list(own) for name, own in columns if name}
