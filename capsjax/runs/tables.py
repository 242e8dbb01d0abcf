"""CSV that a spreadsheet reads as written."""

import csv
import io
from collections.abc import Iterable

from capsjax.console import as_text

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    return as_text("".join(map(_line, rows)))


def _line(row: Iterable[object]) -> str:
    # Before Python 3.13, a cell's carriage return is quoted only if lines end in one.
    csv.writer(line := io.StringIO(), lineterminator="\r\n").writerow(map(_guarded, row))
    return line.getvalue().removesuffix("\r\n") + "\n"


def _guarded(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
