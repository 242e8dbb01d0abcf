"""The cells of a CSV file, as spreadsheets save it and people type it."""

import contextlib
import csv
import io
import json
import logging
import re
from pathlib import Path
from typing import NamedTuple

from capsjax.data.dataset import SPLIT_NAMES
from capsjax.data.images.finding import RAW_ENDINGS, plain_name
from capsjax.errors import CapsjaxError

logger = logging.getLogger(__name__)

_LISTED = re.compile(rf"(.*(?:{'|'.join(map(re.escape, RAW_ENDINGS))})|\S+)\s+(.+)", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def _text(path: Path, encoding: str) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise CapsjaxError(f"Cannot read {path}: {error.strerror}.") from None
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise CapsjaxError(f"{path} is a workbook or an archive. Save the sheet as CSV UTF-8.")
    # JSON's rule tells UTF-8 from UTF-16. Windows-1252 is Excel's plain "CSV" in western locales.
    unicode = json.detect_encoding(content)
    usual = [unicode, "cp1252"] if unicode == "utf-8" else [unicode]
    for name in [encoding] if encoding else usual:
        with contextlib.suppress(UnicodeError):
            text = content.decode(name).replace("\ufeff", "").rstrip("\x1a\0")
            if not encoding and name == "cp1252":
                logger.warning(
                    "%s is not Unicode, and is read as Windows-1252, which gives %r. If that is "
                    "wrong, set data.encoding, to cp1251 or gbk for example.",
                    path,
                    next(x for x in re.split(r"[,;|\t\r\n]", text) if not x.isascii()),
                )
            return text
    kind = f"is not in {encoding}" if encoding else "is in an unknown encoding"
    raise CapsjaxError(f"{path} {kind}. Name it in data.encoding, or save it as CSV UTF-8.")


def _clean(cell: str) -> str:
    cell = cell.replace("\u200b", "").replace("\0", "").strip()
    text_formula = re.fullmatch(r'="(.*)"', cell)  # how exports keep a spreadsheet's hands off
    return plain_name(text_formula[1] if text_formula else cell)


def _parse(text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = [Row(reader.line_num, [_clean(cell) for cell in cells]) for cells in reader]
    return [row for row in rows if any(row.cells)]


def is_picture(cell: str) -> bool:
    return cell.lower().endswith(RAW_ENDINGS)


def read_rows(path: Path, encoding: str) -> list[Row]:
    """The rows, under the delimiter that most often sets a picture's name apart.

    `csv.Sniffer` fails on titles and empty rows, and splits `a.png;cat, big` at the comma.
    """
    text = _text(path, encoding)

    def merit(delimiter: str) -> tuple[int, int]:
        try:
            rows = [row.cells for row in _parse(text[:50_000], delimiter) if len(row.cells) > 1]
        except csv.Error:
            return (0, 0)
        return (sum(any(map(is_picture, cells)) for cells in rows), len(rows))

    try:
        rows = _parse(text, max("\t;,|", key=merit))
        for cell in (cell for row in rows for cell in row.cells):
            first, *rest = cell.splitlines() or [""]
            if any(ending in line.lower() for line in rest for ending in RAW_ENDINGS):
                raise csv.Error(f"the cell {first!r} runs on through later rows")
        return rows if any(len(row.cells) > 1 for row in rows) else [*map(_at_space, rows)]
    except csv.Error as error:
        raise CapsjaxError(f"Cannot read {path} as CSV: {error}. Look for a stray quote.") from None


def _at_space(row: Row) -> Row:
    """A line of a plain list: a path, which may hold spaces if it has its ending, and a label."""
    if not (match := _LISTED.fullmatch(row.cells[0])):
        return row
    path, label = (cell.strip('"') for cell in match.groups())
    words = label.split()
    # A label may have several words, but further numbers or a split's name are further columns.
    is_more = words and (words[-1].lower() in (*SPLIT_NAMES, "split") or "".join(words).isdecimal())
    return Row(row.line, [path, *words] if is_more else [path, label])
