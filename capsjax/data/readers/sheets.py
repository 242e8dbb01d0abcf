"""Where a table's headings and rows begin, and which of its columns hold the inputs."""

import itertools
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from capsjax.config.schema import DataConfig
from capsjax.data.classes import NO_VALUE, NUMBER
from capsjax.data.frames import family_of
from capsjax.data.groups import is_group_heading
from capsjax.data.questions import MissingColumn
from capsjax.data.readers.cells import LEAST_VALUES, clean, is_image_name, key_of, read_cells
from capsjax.data.readers.finder import Finder
from capsjax.data.readers.layouts import MASK_WORD
from capsjax.errors import CapsjaxError, first_few

# The usual headings of each column, in order of preference.
HEADINGS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image", "picture"),
    "label": ("label", "labels", "class", "classname", "classid", "category", "target"),
    "split": ("split", "subset", "set", "partition", "usage"),
}
_IMAGE_ID = re.compile("(image|img|file|photo|picture)(id|no|nr|num|number|name|index)?")
_TOP = 50  # the rows that are searched for the headings
_WIDE = 64  # a table of so many numbers needs no images, and searching the folder is slow
_NUMBERS = re.compile(rf"[\[\s]*({NUMBER.pattern}[\s,]+){{{LEAST_VALUES - 1}}}")


@dataclass(frozen=True)
class Sheet:
    """A table. `inputs` are the columns that name the images, hold them, or hold their values.

    `rivals` are other columns that could be the input. A missing heading becomes the column's
    number, from 1.
    """

    path: Path
    headings: list[str]
    cells: np.ndarray
    lines: list[int]
    inputs: list[int]
    names_files: bool
    rivals: tuple[int, ...] = ()

    def column(self, at: int) -> list[str]:
        return list(map(clean, self.cells[:, at]))

    def find(self, *headings: str) -> int | None:
        keys = list(map(key_of, self.headings))
        for key in map(key_of, headings):
            if keys.count(key) > 1:
                raise CapsjaxError(f"{self.path} has two columns named {key!r}. Keep one.")
            if key in keys:
                return keys.index(key)
        return None

    def has(self, headings: str) -> bool:
        """Whether the sheet has this heading, or every heading in a comma-separated list."""
        return any(
            all(self.find(x) is not None for x in y) for y in ([headings], headings.split(","))
        )

    def require(self, heading: str, key: str) -> int:
        if (at := self.find(heading)) is None:
            raise MissingColumn(f"data.{key} is {heading!r}, which {self.path} lacks{self.listed}.")
        return at

    @property
    def has_lists(self) -> bool:
        """Whether a cell holds all the values of an example, or of one of its channels."""
        return len(self.inputs) == 1 or bool(_NUMBERS.match(clean(self.cells[0, self.inputs[0]])))

    @property
    def listed(self) -> str:
        return f" (it has {first_few(self.headings, 30)})"


def open_sheet(path: Path, config: DataConfig, finder: Finder) -> Sheet:
    return sheet_of(read_cells(path, config.encoding), path, config, finder)


def sheet_of(cells: np.ndarray, path: Path, config: DataConfig, finder: Finder) -> Sheet:
    lines = [at for at, row in enumerate(cells) if any(map(clean, row))]
    top = [list(map(clean, cells[at])) for at in lines[:_TOP]]
    given = (config.path_column, config.label_column, config.split_column, config.group_column)
    usual = {*itertools.chain(*HEADINGS.values()), *map(key_of, given)} - {""}
    first, inputs, names_files = _first_example(top, finder, usual)
    start = _first_row(top, first, usual)
    header = top[start - 1] if start else [""] * cells.shape[1]
    # Joined files repeat their headings.
    lines = [x for x in lines[start:] if not all(map(operator.eq, map(clean, cells[x]), header))]
    if not lines:
        raise CapsjaxError(f"There are no images in {path}. Give a path and a label on each row.")
    width = max((at + 1 for at, heading in enumerate(header) if heading), default=0)
    is_headed = {*map(key_of, header)} & usual and sum(map(bool, header)) > 1
    long = _longer_than(width, cells, lines) if is_headed else []
    if len(long) == len(lines) and _has_row_names(header, cells[lines]):
        header, width = ["", *header[:-1]], width + 1  # R gives its row numbers no heading
        long = _longer_than(width, cells, lines)
    if long:
        raise CapsjaxError(
            f"{path}, line {long[0]} has more cells than headings. Quote a cell with a comma."
        )
    if not names_files:
        is_listed = {*config.path_column} & {*",*"} and not any(map(NUMBER.fullmatch, header))
        if is_listed and not inputs:  # too few to be taken unasked
            inputs = _value_columns([[*map(clean, cells[x])] for x in lines[:_TOP]], header)
        has_index = width and key_of(header[0]) in ("", "unnamed0")  # as pandas writes one
        inputs = [x for x in inputs if (x or not has_index) and any(map(clean, cells[lines, x]))]
    headings = [heading or str(at + 1) for at, heading in enumerate(header)]
    sheet = Sheet(path, headings, cells[lines], [x + 1 for x in lines], inputs, names_files)
    return _with_inputs(sheet, config, finder)


def _has_row_names(header: list[str], rows: np.ndarray) -> bool:
    """Whether the cell that every row has too many is its first, and not a note at its end."""
    images = [at for at, cell in enumerate(rows[0]) if is_image_name(clean(cell))]
    paths = {at for at, heading in enumerate(header) if key_of(heading) in HEADINGS["path"]}
    if paths.intersection(images):
        return False
    return any(at - 1 in paths for at in images) or is_row_number([*map(clean, rows[:, 0])])


def _longer_than(width: int, cells: np.ndarray, rows: list[int]) -> list[int]:
    """The line numbers of those rows that have a cell beyond `width`."""
    return [row + 1 for row in rows if any(map(clean, cells[row, width:]))]


def _with_inputs(sheet: Sheet, config: DataConfig, finder: Finder) -> Sheet:
    """Chooses among the columns that may hold the inputs."""
    given = config.path_column
    inputs, usual = sheet.inputs, None if given else sheet.find(*HEADINGS["path"])
    if inputs and not sheet.names_files and {*given} & {*",*!"} and given not in sheet.headings:
        return replace(sheet, inputs=_listed(sheet, given))
    if given or (usual is not None and not inputs):
        at = sheet.require(given, "path_column") if usual is None else usual
        holds_input = isinstance(cell := sheet.cells[0, at], dict) or _NUMBERS.match(clean(cell))
        return replace(sheet, inputs=[at], names_files=not holds_input)
    if not inputs and _image_ids(sheet, finder):
        others = (at for at, x in enumerate(sheet.headings) if key_of(x) not in HEADINGS["label"])
        ids = [at for at in others if _names_images(sheet, at, finder)]
        return replace(sheet, inputs=ids[:1], names_files=True, rivals=tuple(ids[1:]))
    if not inputs:
        raise MissingColumn(
            f"No column of {sheet.path} names an image{sheet.listed}. Name it with "
            "--config.data.path_column, and the images' folder with --config.data.image_dir. If "
            "its few numbers are the inputs, list their headings in data.path_column."
        )
    if not sheet.names_files:
        searches = sheet.has_lists or len(inputs) < _WIDE or config.image_dir
        ids = _image_ids(sheet, finder) if searches else []
        if config.image_dir and not ids:
            raise MissingColumn(
                f"No column of {sheet.path} names an image in data.image_dir{sheet.listed}. Name "
                "the column with --config.data.path_column, or correct or unset data.image_dir."
            )
        if not sheet.has_lists:
            return replace(sheet, rivals=tuple(ids))
        labels = {*HEADINGS["label"], key_of(config.label_column)}
        first, *rivals = [x for x in inputs if key_of(sheet.headings[x]) not in labels] or inputs
        return replace(sheet, inputs=[first], rivals=(*rivals, *ids))
    cells = {at: clean(sheet.cells[0, at]) for at in inputs}
    if usual is not None and (usual in inputs or not is_image_name(cells[inputs[0]])):
        return replace(sheet, inputs=[usual])
    if not is_image_name(cells[inputs[0]]):
        first, *rivals = _id_columns(sheet, finder) or inputs[:1]
        return replace(sheet, inputs=[first], rivals=tuple(rivals))
    inputs = [at for at in inputs if not MASK_WORD.search(key_of(sheet.headings[at]))] or inputs
    files = {}
    for at in inputs if len(inputs) > 1 else ():
        if found := is_image_name(cells[at]) and finder.anywhere(cells[at]):
            files.setdefault(found[0], at)
    first, *rivals = files.values() or inputs[:1]
    return replace(sheet, inputs=[first], rivals=tuple(rivals))


def fits(term: str, heading: str) -> bool:
    """Whether a term of `data.path_column`, such as `x*` or `!id`, means this heading."""
    pattern = ".*".join(map(re.escape, term.lstrip("!").split("*")))
    return bool(re.fullmatch(pattern, heading, re.IGNORECASE))


def leaving_out(headings: Iterable[str], given: str = "") -> str:
    """A value of `data.path_column` that also leaves out these columns."""
    return ",".join([given, *(f"!{x.replace(',', '*')}" for x in headings)]).lstrip(",")


def _listed(sheet: Sheet, given: str) -> list[int]:
    """The columns of values that a list such as `x*,age` or `!id` selects."""
    chosen, dropped = [], []
    for term in map(str.strip, given.split(",")):
        found = [at for at in sheet.inputs if fits(term, sheet.headings[at])]
        found = found or [at for at, x in enumerate(sheet.headings) if x == term]  # of yes and no
        if not (found or term.startswith("!")):
            raise MissingColumn(
                f"data.path_column lists {term!r}, which is no column of values in "
                f"{sheet.path}{sheet.listed}."
            )
        (dropped if term.startswith("!") else chosen).extend(found)
    if not (kept := [at for at in dict.fromkeys(chosen or sheet.inputs) if at not in dropped]):
        raise MissingColumn(f"data.path_column leaves no column of {sheet.path}.")
    return kept


def _image_ids(sheet: Sheet, finder: Finder) -> list[int]:
    """The columns that have an ID's heading, and name images."""
    keys = enumerate(map(key_of, sheet.headings))
    ids = (at for at, x in keys if x in ("id", *HEADINGS["path"]) or _IMAGE_ID.fullmatch(x))
    return [at for at in ids if _names_images(sheet, at, finder)]


def _names_images(sheet: Sheet, at: int, finder: Finder) -> bool:
    """Whether a column's cells all name images, as 7 does 0007.png."""
    cells = {*map(clean, sheet.cells[:_TOP, at])}
    return len(cells) > 1 and all(map(finder.numbered, cells))


def _id_columns(sheet: Sheet, finder: Finder) -> list[int]:
    """The columns whose IDs may name the images. Any numbers match files such as 1.png."""
    keys, hits, first = [*map(key_of, sheet.headings)], {}, {}
    if all(map(str.isdigit, keys)):  # a plain list of IDs and labels
        return []
    for at, key in enumerate(keys):
        cells = tuple(map(clean, sheet.cells[:_TOP, at]))
        if key not in HEADINGS["label"] and first.setdefault(cells, at) == at:
            found = (finder.anywhere(x) or finder.anywhere(x, folders=True) for x in {*cells})
            hits[at] = sum(map(bool, found))
    best = [at for at in hits if hits[at] >= 0.95 * max([2, *hits.values()])]
    best = [at for at in best if not MASK_WORD.search(keys[at])] or best
    named = [at for at in hits if hits[at] > 1 and _IMAGE_ID.fullmatch(keys[at])]
    ids = [at for at in best if keys[at].endswith("id") and not is_group_heading(keys[at])]
    ids = [at for at in ids if not is_row_number(sheet.column(at))]
    found = [at for at in best if at in named] or [*(ids or best), *named]
    # Row numbers, as pandas writes them, give way to any ID.
    has_id = any(
        at in named or keys[at].endswith("id") or is_group_heading(keys[at]) for at in found
    )
    return [at for at in found if not (has_id and keys[at] in ("1", "unnamed0"))]


def is_row_number(cells: list[str]) -> bool:
    first = int(cells[0] == "1")
    return len(cells) > 4 and all(cell == str(at) for at, cell in enumerate(cells, first))


def _first_example(
    top: list[list[str]], finder: Finder, usual: set[str]
) -> tuple[int, list[int], bool]:
    """The first example's row, its candidate input columns, and whether they name files."""

    def first(test: Callable[[str], object], least: int = 1) -> tuple[int, list[int]] | None:
        rows = ([at for at, cell in enumerate(row) if cell and test(cell)] for row in top)
        return next(((at, x) for at, x in enumerate(rows) if len(x) >= least), None)

    if found := first(lambda x: is_image_name(x) and x[-4:] != ".npy") or first(is_image_name):
        return *found, True
    if found := first(lambda x: _NUMBERS.match(x) and x.count("[") < 2):
        return *found, False
    if not first(NUMBER.fullmatch, _WIDE):
        for folders in (False, True):
            if found := first(lambda cell, x=folders: finder.anywhere(cell, folders=x)):
                hits = {
                    x: len({r[x] for r in top if finder.anywhere(r[x], folders=folders)})
                    for x in found[1]
                }
                if max(hits.values()) > 1 or len(top) < 3:
                    return found[0], sorted(hits, key=lambda x: -hits[x]), True
    if found := first(_NUMBERS.match):  # beside the names of images, a list of lists is an outline
        return *found, False
    if found := first(NUMBER.fullmatch, LEAST_VALUES):
        at = found[0] + _heads_values(top[found[0] :], usual)
        return at, _value_columns(top[at + 1 :] or top[at:], top[at - 1] if at else None), False
    return len(top), [], False


def _value_columns(rows: list[list[str]], header: list[str] | None) -> list[int]:
    """The columns of numbers. One with a stray word stays among its kind, to be refused later."""
    columns = [*zip(*rows, strict=True)]
    pure = [all(NUMBER.fullmatch(x) or NO_VALUE.fullmatch(x) for x in y) for y in columns]
    if header is None:
        is_kin = np.logical_or.accumulate(pure) & np.logical_or.accumulate(pure[::-1])[::-1]
    else:
        families = {*itertools.compress(map(family_of, header), pure)}
        is_kin = [family_of(x) != x and family_of(x) in families for x in header]
    return [
        at
        for at, column in enumerate(columns)
        if pure[at] or (is_kin[at] and any(map(NUMBER.fullmatch, column)))
    ]


def _heads_values(rows: list[list[str]], usual: set[str]) -> bool:
    """Whether the first row's numbers are headings. A smooth signal may be monotonic too."""
    first, *below = rows
    if not _is_ramp(first) or not below:
        return False
    recurring = [first[at] for at in (0, -1) if first[at] in (row[at] for row in below)]
    if any(cell and not NUMBER.fullmatch(cell) for cell in recurring):  # a class's name
        return False
    if usual.intersection(key_of(x) for x in first if not NUMBER.fullmatch(x)):
        return True
    if (_steps(first) == 1).all():
        return not np.array_equal(_steps(first), _steps(below[0]))
    is_numbered = first[0] in recurring and not _is_ramp(["0", *first])  # a class's number
    return not (is_numbered or _is_ramp(below[0]))


def _steps(row: list[str]) -> np.ndarray:
    return np.diff([float(x.replace(",", ".")) for x in row if NUMBER.fullmatch(x)][1:])


def _is_ramp(row: list[str]) -> bool:
    """Whether a row's numbers are monotonic, as headings such as wavelengths are."""
    return bool(((steps := _steps(row)) > 0).all() or (steps < 0).all())


def _first_row(top: list[list[str]], first: int, usual: set[str]) -> int:
    """The first row of examples. The row above it, if there is one, holds the headings."""
    counts = [len({*map(key_of, row)} & usual) for row in top[:first]]
    if any(counts):
        return counts.index(max(counts)) + 1
    if first == len(top):  # no example is known, so the fullest row is shown as the headings
        return 1 + int(np.argmax([sum(map(bool, row)) for row in top] or 0)) if top else 0
    # A row without an image is still an example if it shares a cell value with later rows.
    later = {pair for row in top[first:] for pair in enumerate(row) if pair[1]}
    is_title = [
        later.isdisjoint(enumerate(row)) or (_is_ramp(row) and len(row) >= LEAST_VALUES)
        for row in top[:first]
    ]
    return [*is_title, False].index(False)
