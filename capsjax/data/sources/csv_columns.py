"""Which of a table's columns hold the paths, labels, splits and groups."""

import itertools
import logging
import re
from pathlib import Path
from typing import NamedTuple

from capsjax.config.schema import DataConfig
from capsjax.data.images.decoding import first_few
from capsjax.data.images.finding import PICTURE_ENDINGS, plain_name
from capsjax.data.sources.csv_pictures import Finder
from capsjax.data.sources.csv_rows import Row, is_picture
from capsjax.errors import CapsjaxError

logger = logging.getLogger(__name__)

# The headings that name each column, the most telling first.
_HEADINGS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image", "picture"),
    "label": ("label", "labels", "class", "classname", "classid", "category", "target"),
    "split": ("split", "subset", "set", "isvalid"),
    "group": ("group", "groupid"),
}
_TOP = 50  # rows, among which the headings are
_ONE, _ZERO = re.compile(r"(?i)1([.,]0+)?|true"), re.compile(r"(?i)0([.,]0+)?|false")


class MissingColumn(CapsjaxError):
    """A table lacks a heading that the config names."""


class Layout(NamedTuple):
    """`body` is the rows below any title and headings.

    The columns `one_hot` stand in for a label column. With `has_several`, a row may have any
    number of ones there.
    """

    columns: dict[str, int]
    headings: list[str]
    body: list[Row]
    one_hot: list[int]
    has_several: bool
    warnings: list[str]


def key_of(heading: str) -> str:
    return re.sub(r"[\W_]", "", plain_name(heading).lower())


def is_one(cell: str) -> bool:
    return bool(_ONE.fullmatch(cell))


def is_zero(cell: str) -> bool:
    return bool(_ZERO.fullmatch(cell))


def find_layout(rows: list[Row], path: Path, config: DataConfig, finder: Finder) -> Layout:
    given = {"path": config.path_column, "label": config.label_column, "group": config.group_column}
    given = {role: heading for role, heading in given.items() if heading}
    first, pictured = _first_picture(rows, finder)
    header, body = _header_and_body(rows, first, given, path)
    if not body:
        raise CapsjaxError(f"There are no pictures in {path}. Give a path and a label on each row.")
    columns, warnings = _named_columns(header, given, path), []
    one_hot = [] if "label" in columns else _listed_columns(given.get("label", ""), header.cells)
    listed = f" (it has {first_few([x for x in header.cells if x], 30)})" if header.cells else ""
    if absent := [x for x in given if x not in columns and not (x == "label" and one_hot)]:
        role = absent[0]
        raise MissingColumn(f"data.{role}_column is {given[role]!r}, which {path} lacks{listed}.")

    # Several columns of ids may all name pictures by chance, but an ending is no chance.
    pictured = [column for column in pictured if column not in columns.values()]
    if pictured and (len(pictured) == 1 or is_picture(rows[first].cell(pictured[0]))):
        columns.setdefault("path", pictured[0])
    if "path" in columns and "label" not in columns and not one_hot:
        filled = {column for row in body for column, cell in enumerate(row.cells) if cell}
        spare = sorted(filled - set(columns.values()))
        if len(spare) == 1 and not _numbers_the_rows(spare[0], body):
            columns["label"] = spare[0]
            if heading := header.cell(spare[0]):
                warnings.append(
                    f"{path} has no heading 'label', so {heading!r} is taken as the label."
                )
        elif len(spare) > 1 and all(header.cell(x) and _is_binary(x, body) for x in spare):
            one_hot = spare
    if lacking := [
        x for x in ("path", "label") if x not in columns and (x == "path" or not one_hot)
    ]:
        flags = " ".join(f"--config.data.{role}_column=HEADING" for role in lacking)
        raise CapsjaxError(
            f"{path} needs a column with the heading {lacking[0]!r}{listed}. Name yours with "
            f"{flags}, and the pictures' folder, if it is another, with --config.data.image_dir."
        )
    has_several = any(sum(is_one(row.cell(x)) for x in one_hot) > 1 for row in body)
    if has_several and "label" not in given:
        warnings.append(
            f"Pictures of {path} have several labels, among the columns "
            f"{first_few([header.cell(x) for x in one_hot], 30)}. If not all of those are classes, "
            "name one, or list those that are, in data.label_column."
        )
    has_several = has_several or bool(config.label_separator)
    return Layout(columns, header.cells, body, one_hot, has_several, warnings)


def _header_and_body(
    rows: list[Row], first: int, given: dict[str, str], path: Path
) -> tuple[Row, list[Row]]:
    """`first` is the first row that names a picture. A table without headings gets empty ones."""
    above, none = rows[: min(first, _TOP)], Row(0, [])
    header = max(above, key=lambda row: len(_named_columns(row, given, path)), default=none)
    if _named_columns(header, given, path):
        body = [row for row in rows if row.line > header.line]
        body = [row for row in body if row.cells != header.cells]  # as joined files repeat them
    elif first < len(rows):
        # A row whose picture is missing is known by a label that later rows have too.
        later = {pair for row in rows[first:] for pair in enumerate(row.cells) if pair[1]}
        titles = list(itertools.takewhile(lambda x: later.isdisjoint(enumerate(x.cells)), above))
        header = titles[-1] if titles else none
        body = rows[len(titles) if len(titles) < len(above) else first :]
    else:  # the fullest row is shown as the headings
        header = max(above, key=lambda row: sum(map(bool, row.cells)), default=none)
        body = [row for row in rows if row.line > header.line]
    if lines := [row.line for row in above if row.line < header.line]:
        logger.info("Passed over the title of %s: line %s.", path, first_few(lines))
    return header, body


def _first_picture(rows: list[Row], finder: Finder) -> tuple[int, list[int]]:
    """The first row that names a picture, an .npy file or else an id, and the columns that do."""
    for names_picture, searched in (
        (lambda cell: cell.lower().endswith(PICTURE_ENDINGS), rows),
        (is_picture, rows),
        (finder.matches, rows[:_TOP]),
    ):
        for index, row in enumerate(searched):
            if columns := [at for at, cell in enumerate(row.cells) if cell and names_picture(cell)]:
                return index, columns
    return len(rows), []


def _named_columns(row: Row, given: dict[str, str], path: Path) -> dict[str, int]:
    keys = [key_of(cell) for cell in row.cells]
    taken = {key_of(heading) for heading in given.values()}
    columns = {}
    for role, usual in _HEADINGS.items():
        headings = [key_of(given[role])] if role in given else [x for x in usual if x not in taken]
        if heading := next((heading for heading in headings if heading in keys), None):
            if keys.count(heading) > 1:
                raise CapsjaxError(f"{path} has two columns named {heading!r}. Keep one.")
            columns[role] = keys.index(heading)
    return columns


def _listed_columns(text: str, headings: list[str]) -> list[int]:
    """The columns of `data.label_column=A,B,C`, if all are there."""
    keys, wanted = [x.casefold() for x in headings], [x.strip().casefold() for x in text.split(",")]
    return [keys.index(key) for key in wanted] if text and set(wanted) <= set(keys) else []


def _is_binary(column: int, body: list[Row]) -> bool:
    return all(is_one(row.cell(column)) or is_zero(row.cell(column)) for row in body)


def _numbers_the_rows(column: int, body: list[Row]) -> bool:
    """An index is no label: each picture would be a class."""
    cells = [row.cell(column) for row in body]
    return len(set(cells)) == len(cells) >= 10 and all(map(str.isdecimal, cells))
