"""Groups and splits that a second table, beside that of the labels, gives for the same images."""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from capsjax.config.schema import NONE, DataConfig
from capsjax.data.groups import is_group_heading, is_person_heading
from capsjax.data.questions import Unclear
from capsjax.data.readers.cells import TABLE_ENDINGS, clean, every_table, is_image_name, key_of
from capsjax.data.readers.finder import Finder
from capsjax.data.readers.sheets import HEADINGS, Sheet, sheet_of
from capsjax.data.source import split_of
from capsjax.errors import CapsjaxError

_MOST_TABLES = 10  # any more are probably one file per image
_MOST_SIZE = 10  # times the size of the table of labels
_is_split_heading = HEADINGS["split"].__contains__
# By key, a heading that makes a search needless, and one that is worth adding.
_HEADINGS = {
    "group_column": (is_person_heading, is_group_heading),
    "split_column": (_is_split_heading, _is_split_heading),
}


def with_neighbours(sheet: Sheet, config: DataConfig, finder: Finder) -> Sheet:
    """Adds the group and split columns that the sheet lacks, from the tables beside it."""
    keys, fits = {*map(key_of, sheet.headings)}, {}
    for name, (is_enough, is_usual) in _HEADINGS.items():
        given = getattr(config, name)
        is_given = key_of(given).__eq__
        if given != NONE and not any(map(is_given if given else is_enough, keys)):
            fits[name] = is_given if given else is_usual
    for other, rows in _listing_most(sheet, config, finder) if fits else ():
        for name, (at, heading) in itertools.product([*fits], enumerate(other.headings)):
            if key_of(heading) in keys or not fits[name](key_of(heading)):
                continue
            if name == "split_column" and not config.split_column:
                readings = {"those splits": {name: heading}, "no stated splits": {name: NONE}}
                cause = f"{other.path} has splits for the images of {sheet.path.name}."
                raise Unclear(cause, readings)
            cells = np.array([other.cells[row, at] if row >= 0 else None for row in rows], object)
            if not getattr(config, name) and {*map(clean, cells)} <= {"", "0", "1"}:
                continue  # it marks images that show a person
            wider = np.column_stack([sheet.cells, cells])
            sheet = replace(sheet, headings=[*sheet.headings, heading], cells=wider)
            keys.add(key_of(heading))
    return sheet


def _listing_most(
    sheet: Sheet, config: DataConfig, finder: Finder
) -> Iterator[tuple[Sheet, list[int]]]:
    """The tables that list most of the sheet's images, with each image's row there, or -1."""
    for path in _beside(sheet.path):
        tables = []
        with suppress(CapsjaxError):
            tables = every_table(path, config.encoding)
        for cells in tables[1:] if path == sheet.path else tables:
            try:
                other = sheet_of(cells, path, DataConfig(), finder)
            except CapsjaxError:  # not a table of images
                continue
            if other.headings == ["1", "2"] and re.search("(?i)split|partition", path.stem):
                other = replace(other, headings=["path", "split"])
            rows = _rows_in(other, sheet) if other.names_files else [-1]
            if rows.count(-1) <= len(rows) / 10:
                yield other, rows


def _beside(table: Path) -> list[Path]:
    """The files that may describe the same images. A workbook's own further sheets may too."""
    files = [x for x in table.parent.iterdir() if x.suffix.lower() in TABLE_ENDINGS and x.is_file()]
    files = [x for x in files if x != table or x.suffix.lower() == ".xlsx"]
    # Of other formats the largest come first, but a far larger one may hold other data.
    sizes = {x: x.stat().st_size for x in files if x.suffix != table.suffix}
    limit = 2**20 + _MOST_SIZE * table.stat().st_size
    others = [x for x in sizes if sizes[x] <= limit or _starts_with_people(x)]
    others.sort(key=lambda x: (-sizes[x], x))
    return sorted({*files} - {*sizes})[:_MOST_TABLES] + others[:_MOST_TABLES]


def _starts_with_people(table: Path) -> bool:
    """Whether the first lines of a text file speak of people and of images."""
    with suppress(OSError), table.open(errors="ignore") as file:
        cells = re.split("[,;:|\t\n]", start := file.read(4096))
        has_images = re.search("(?i)ima?g|file|path", start) or any(map(is_image_name, cells))
        return bool(has_images) and any(map(is_person_heading, map(key_of, cells)))
    return False


def _rows_in(other: Sheet, sheet: Sheet) -> list[int]:
    """Matches the images by as many of their paths' last parts as both tables give."""
    theirs, ours = ([*map(_parts, x.column(x.inputs[0]))] for x in (other, sheet))
    depth, deepest = sorted(max(map(len, x)) for x in (theirs, ours))
    splits = {split_of(x.path.stem) for x in (other, sheet)} - {None}
    places = {parts[-depth:]: row for row, parts in enumerate(theirs)}
    # The parts that are left out must not be what tells some images apart.
    is_vague = any(len({parts[-depth:] for parts in x}) < len({*x}) for x in (theirs, ours))
    if is_vague or (depth < deepest and len(splits) > 1):
        return [-1] * len(ours)
    return [places.get(parts[-depth:], -1) for parts in ours]


def _parts(cell: str) -> tuple[str, ...]:
    path = cell.rpartition(".")[0] if is_image_name(cell) else cell
    return tuple(part for part in re.split(r"[\\/]", path) if part != ".")
