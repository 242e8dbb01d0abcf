"""Rows as aligned text, as HTML, or as CSV that a spreadsheet reads as written."""

import csv
import io
from collections.abc import Iterable, Sequence

from tabulate import tabulate

from capsjax.console import as_line, as_text

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def text_table(
    headings: Sequence[str],
    rows: Iterable[Iterable[object]],
    sides: Sequence[str] = (),
    form: str = "plain",
) -> str:
    """Every cell stays the text that it is. By default all columns but the first are set right."""
    cells = [[as_line(str(cell)) for cell in row] for row in (headings, *rows)]
    sides = (sides or ["left", *["right"] * (len(headings) - 1)]) if cells[1:] else ()
    return tabulate(cells[1:], cells[0], form, colalign=sides or None, disable_numparse=True)


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    return as_text("".join(map(_line, rows)))


def _line(row: Iterable[object]) -> str:
    # Before Python 3.13, a cell's carriage return is quoted only if lines end in one.
    csv.writer(line := io.StringIO(), lineterminator="\r\n").writerow(map(_guarded, row))
    return line.getvalue().removesuffix("\r\n") + "\n"


def _guarded(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
