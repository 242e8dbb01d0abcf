"""The label, or the labels, that a table's row gives its picture."""

import re
from decimal import Decimal
from pathlib import Path

from capsjax.data.classes import Label
from capsjax.data.sources.csv_columns import Layout, is_one, is_zero
from capsjax.data.sources.csv_rows import Row
from capsjax.errors import CapsjaxError

NO_VALUE = re.compile(r"|NA|NULL|(?i:#?n/a|<na>|nan|-?inf)|#[A-Z/0]+[!?]")  # the last: #REF!
_FORMATTED = re.compile(r"-?\d+([.,](0|00|0000+))?|-?\d([.,]\d+)?[eE][+-]\d\d")
_LIST = re.compile(r"\[[^][]*\]|\([^()]*\)|\{[^{}]*\}")  # as pandas writes one


def row_label(row: Row, layout: Layout, separator: str, where: str) -> Label:
    if layout.one_hot:
        return _hot_headings(row, layout, where)
    cell = row.cell(layout.columns["label"])
    if not separator:
        check_filled(cell, "label", where)
        return plain_label(cell)
    quotes, cell = (" '\"", cell[1:-1]) if _LIST.fullmatch(cell) else (None, cell)
    parts = cell.split(None if separator.isspace() else separator.strip())
    names = [name for part in parts if (name := part.strip().strip(quotes))]
    for name in names:
        check_filled(name, "label", where)
    return tuple(sorted(set(map(plain_label, names))))


def check_filled(cell: str, role: str, where: str) -> None:
    if NO_VALUE.fullmatch(cell):
        has = f", only {cell!r}" if cell else ""
        raise CapsjaxError(f"{where} has no {role}{has}. Fill it in, or remove the row.")


def _hot_headings(row: Row, layout: Layout, where: str) -> Label:
    cells = [row.cell(column) for column in layout.one_hot]
    for cell in cells:
        if cell and not is_one(cell) and not is_zero(cell):
            raise CapsjaxError(f"{where} has {cell!r} in a class's column, which takes 1 or 0.")
    hot = [layout.headings[column] for column in layout.one_hot if is_one(row.cell(column))]
    for heading in hot:
        check_filled(heading, "label", where)
    if not hot and not layout.has_several:
        raise CapsjaxError(
            f"{where} has no label. If not all the columns of ones and zeros are classes, name "
            "one, or list those that are, in data.label_column."
        )
    return tuple(sorted(map(plain_label, hot))) if layout.has_several else plain_label(hot[0])


def plain_label(cell: str) -> str:
    """The cell, with a whole number spelt plainly: 2.00 and 2e+00 are 2, but 007 stays."""
    if _FORMATTED.fullmatch(cell) and not (cell.isascii() and cell.isdigit()):
        number = Decimal(cell.replace(",", "."))
        if number == int(number):
            return str(int(number))
    return " ".join(cell.split())


def check_spellings(class_names: tuple[str, ...], path: Path) -> None:
    seen = {}
    for name in class_names:
        # Single letters may well be classes in both cases.
        key = name.lstrip("0") if name.isdigit() else name.casefold() if len(name) > 1 else name
        if seen.setdefault(key, name) != name:
            raise CapsjaxError(
                f"{path} has the labels {seen[key]!r} and {name!r}. Spell them alike if they are "
                "one class, or more differently if they are two."
            )
