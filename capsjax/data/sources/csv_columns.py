"""Which of a table's columns hold the paths, labels, splits and groups."""

import logging
import re
from pathlib import Path
from typing import NamedTuple

from capsjax.config.schema import DataConfig
from capsjax.data.images.decoding import first_few
from capsjax.data.images.finding import plain_name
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


class Layout(NamedTuple):
    """`body` is the rows below any title and headings. `one_hot` stands in for a label column."""

    columns: dict[str, int]
    headings: list[str]
    body: list[Row]
    one_hot: list[int]
    warnings: list[str]


def key_of(heading: str) -> str:
    return re.sub(r"[\W_]", "", plain_name(heading).lower())


def is_one(cell: str) -> bool:
    return bool(_ONE.fullmatch(cell))


def find_layout(rows: list[Row], path: Path, config: DataConfig, finder: Finder) -> Layout:
    given = {"path": config.path_column, "label": config.label_column, "group": config.group_column}
    given = {role: heading for role, heading in given.items() if heading}
    first, pictured = _first_picture(rows, finder)
    above = rows[: min(first, _TOP)]
    header = max(above, key=lambda row: len(_named_columns(row, given, path)), default=None)
    columns = _named_columns(header, given, path) if header else {}
    if header and columns:
        headings, body = header.cells, [row for row in rows if row.line > header.line]
        body = [row for row in body if row.cells != headings]  # as joined files repeat them
    elif pictured:
        headings, body = above[-1].cells if above else [], rows[first:]
    else:  # nothing is recognised, so the first of the fullest rows is shown as the headings
        header = max(above, key=lambda row: sum(map(bool, row.cells)), default=Row(0, []))
        headings, body = header.cells, [row for row in rows if row.line > header.line]
    if not body:
        raise CapsjaxError(f"There are no pictures in {path}. Give a path and a label on each row.")
    if titles := [
        row.line for row in rows[:_TOP] if row.line < body[0].line and row.cells != headings
    ]:
        logger.info(
            "Passed over what stands above the table in %s: line %s.", path, first_few(titles)
        )

    listed = f" (it has {first_few([x for x in headings if x], 30)})" if headings else ""
    one_hot = _listed_columns(given.get("label", ""), headings) if "label" not in columns else []
    for role in given.keys() - columns.keys() - ({"label"} if one_hot else set()):
        raise CapsjaxError(f"data.{role}_column is {given[role]!r}, which {path} lacks{listed}.")
    pictured = [column for column in pictured if column not in columns.values()]
    if (
        "path" not in columns
        and pictured
        and (len(pictured) == 1 or is_picture(rows[first].cell(pictured[0])))
    ):
        columns["path"] = pictured[0]
    warnings = []
    if "path" in columns and "label" not in columns and not one_hot:
        filled = {column for row in body for column, cell in enumerate(row.cells) if cell}
        if len(spare := sorted(filled - set(columns.values()))) == 1:
            columns["label"] = spare[0]
            if heading := Row(0, headings).cell(spare[0]):
                warnings.append(
                    f"{path} has no heading 'label', so {heading!r} is taken as the label."
                )
        else:
            one_hot = _one_hot_columns([x for x in spare if Row(0, headings).cell(x)], body)
    if lacking := [
        x for x in ("path", "label") if x not in columns and (x == "path" or not one_hot)
    ]:
        flags = " ".join(f"--config.data.{role}_column=HEADING" for role in lacking)
        raise CapsjaxError(
            f"{path} needs a column with the heading {lacking[0]!r}{listed}. Name yours with "
            f"{flags}, and the pictures' folder, if it is another, with --config.data.image_dir."
        )
    return Layout(columns, headings, body, one_hot, warnings)


def _first_picture(rows: list[Row], finder: Finder) -> tuple[int, list[int]]:
    """The first row that names a picture, by its ending or else as an id, and those columns."""
    for names_picture, searched in ((is_picture, rows), (finder.matches, rows[:_TOP])):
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
    keys, wanted = [key_of(x) for x in headings], [key_of(x) for x in text.split(",")]
    return [keys.index(key) for key in wanted] if text and set(wanted) <= set(keys) else []


def _one_hot_columns(spare: list[int], body: list[Row]) -> list[int]:
    """The columns of ones and zeros, unless other columns might as well hold the label."""
    binary = [
        column
        for column in spare
        if all(is_one(row.cell(column)) or _ZERO.fullmatch(row.cell(column)) for row in body)
    ]
    has_one_each = all(sum(is_one(row.cell(column)) for column in binary) == 1 for row in body)
    return binary if len(binary) > 1 and (has_one_each or binary == spare) else []
