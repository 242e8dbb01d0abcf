"""A CSV file of paths and labels, as spreadsheets save it."""

import contextlib
import csv
import functools
import io
import json
import os
import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from capsjax.data.classes import ordered
from capsjax.data.dataset import SPLIT_NAMES
from capsjax.data.images.decoding import first_few
from capsjax.data.images.finding import PICTURE_ENDINGS, missing, plain_name
from capsjax.data.sources.listings import Entry, Listing
from capsjax.errors import CapsjaxError, unknown

# The headings that name each column, the most telling first.
_HEADINGS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image", "picture"),
    "label": ("label", "labels", "class", "classname", "classid", "category", "target"),
    "split": ("split", "subset", "set", "isvalid"),
    "group": ("group", "groupid"),
}
_IS_VALID = {"true": "validation", "1": "validation", "false": "train", "0": "train"}
_NO_VALUE = re.compile(r"|NA|NULL|(?i:#?n/a|<na>|nan|-?inf)|#[A-Z/0]+[!?]")  # the last: #REF!
_FORMATTED = re.compile(r"-?\d+([.,](0|00|0000+))?|-?\d([.,]\d+)?[eE][+-]\d\d")


class _Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def _text(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise CapsjaxError(f"Cannot read {path}: {error.strerror}.") from None
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise CapsjaxError(f"{path} is a workbook or an archive. Save the sheet as CSV UTF-8.")
    # JSON's rule tells UTF-8 from UTF-16. Windows-1252 is Excel's plain "CSV" in western locales.
    unicode = json.detect_encoding(content)
    for encoding in [unicode, "cp1252"] if unicode == "utf-8" else [unicode]:
        with contextlib.suppress(UnicodeDecodeError):
            return content.decode(encoding).replace("\ufeff", "").rstrip("\x1a\0")
    raise CapsjaxError(f"{path} is in an unknown encoding. Save it as CSV UTF-8.")


def _clean(cell: str) -> str:
    cell = cell.replace("\u200b", "").replace("\0", "").strip()
    text_formula = re.fullmatch(r'="(.*)"', cell)  # how exports keep a spreadsheet's hands off
    return plain_name(text_formula[1] if text_formula else cell)


def _parse(text: str, delimiter: str) -> list[_Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = [_Row(reader.line_num, [_clean(cell) for cell in cells]) for cells in reader]
    return [row for row in rows if any(row.cells)]


def _is_picture(cell: str) -> bool:
    return cell.lower().endswith(PICTURE_ENDINGS)


def _rows(path: Path) -> list[_Row]:
    """The rows, under the delimiter that most often sets a picture's name apart.

    `csv.Sniffer` fails on titles and empty rows, and splits `a.png;cat, big` at the comma.
    """
    text = _text(path)

    def merit(delimiter: str) -> tuple[int, int]:
        try:
            rows = [row.cells for row in _parse(text[:50_000], delimiter) if len(row.cells) > 1]
        except csv.Error:
            return (0, 0)
        return (sum(any(map(_is_picture, cells)) for cells in rows), len(rows))

    try:
        rows = _parse(text, max("\t;,|", key=merit))
        for cell in (cell for row in rows for cell in row.cells):
            first, *rest = cell.splitlines() or [""]
            if any(ending in line.lower() for line in rest for ending in PICTURE_ENDINGS):
                raise csv.Error(f"the cell {first!r} runs on through later rows")
        return rows
    except csv.Error as error:
        raise CapsjaxError(f"Cannot read {path} as CSV: {error}. Look for a stray quote.") from None


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _named_columns(row: _Row, path: Path) -> dict[str, int]:
    keys = [_key(cell) for cell in row.cells]
    columns = {}
    for role, headings in _HEADINGS.items():
        if heading := next((heading for heading in headings if heading in keys), None):
            if keys.count(heading) > 1:
                raise CapsjaxError(f"{path} has two columns named {heading!r}. Keep one.")
            columns[role] = keys.index(heading)
    return columns


def _layout(rows: list[_Row], path: Path) -> tuple[dict[str, int], list[str], list[_Row]]:
    """The column of each role, the headings, and the rows below any title and headings."""
    first = next((i for i, row in enumerate(rows) if any(map(_is_picture, row.cells))), len(rows))
    above = rows[: min(first, 50)]
    header = max(above, key=lambda row: len(_named_columns(row, path)), default=None)
    columns = _named_columns(header, path) if header else {}
    if header and columns:
        headings, body = header.cells, [row for row in rows if row.line > header.line]
        body = [row for row in body if row.cells != headings]  # as joined files repeat them
    else:
        headings, body = above[-1].cells if above else [], rows[first:]
    if not body:
        raise CapsjaxError(f"There are no pictures in {path}. Give a path and a label on each row.")

    if "path" not in columns and first < len(rows):
        columns["path"] = [*map(_is_picture, rows[first].cells)].index(True)
    filled = {column for row in body for column, cell in enumerate(row.cells) if cell}
    spare = filled - set(columns.values())
    if "label" not in columns and len(spare) == 1:
        columns["label"] = spare.pop()
    for role in ("path", "label"):
        if role not in columns:
            has = f" (it has {first_few(headings, 8)})" if headings else ""
            raise CapsjaxError(f"{path} needs a column with the heading {role!r}{has}.")
    return columns, headings, body


def _finder(folder: Path) -> Callable[[str], str | None]:
    """Looks paths up from `folder`, with either kind of slash and in either Unicode form."""

    @functools.cache
    def names(directory: str) -> dict[str, str]:
        try:
            return {plain_name(entry.name): entry.name for entry in Path(directory).iterdir()}
        except OSError:
            return {}

    def find(cell: str) -> str | None:
        path = folder / cell
        if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on an overlong name)
            written = Path(os.path.expanduser(cell.replace("\\", "/")))  # noqa: PTH111
            path = folder
            for part in written.parts:
                path /= names(str(path)).get(part, part)
        return str(path) if os.path.isfile(path) else None  # noqa: PTH113

    return find


def _label(cell: str) -> str:
    """The cell, with a whole number spelt plainly: 2.00 and 2e+00 are 2, but 007 stays."""
    if _FORMATTED.fullmatch(cell) and not (cell.isascii() and cell.isdigit()):
        number = Decimal(cell.replace(",", "."))
        if number == int(number):
            return str(int(number))
    return " ".join(cell.split())


def _check_spellings(class_names: tuple[str, ...], path: Path) -> None:
    seen = {}
    for name in class_names:
        # Single letters may well be classes in both cases.
        key = name.lstrip("0") if name.isdigit() else name.casefold() if len(name) > 1 else name
        if seen.setdefault(key, name) != name:
            raise CapsjaxError(
                f"{path} has the labels {seen[key]!r} and {name!r}. Spell them alike if they are "
                "one class, or more differently if they are two."
            )


def list_table(path: Path) -> Listing:
    columns, headings, body = _layout(_rows(path), path)
    is_flag = "split" in columns and _key(headings[columns["split"]]) == "isvalid"
    split_names = _IS_VALID if is_flag else SPLIT_NAMES
    find = _finder(path.parent)
    splits: dict[str, list[Entry]] = {}
    seen: dict[str, tuple[int, str, str]] = {}
    repeats = []
    for row in body:
        where = f"{path}, line {row.line}"
        cells = {role: row.cell(column) for role, column in columns.items()}
        if row.cells[0].startswith("#") and not find(cells["path"]):
            continue
        if len(headings) > max(columns.values()) and any(row.cells[len(headings) :]):
            raise CapsjaxError(f"{where} has more cells than headings. Quote a cell with a comma.")
        for role in ("path", "label"):
            if _NO_VALUE.fullmatch(cells[role]):
                has = f", only {cells[role]!r}" if cells[role] else ""
                raise CapsjaxError(f"{where} has no {role}{has}. Fill it in, or remove the row.")
        file = find(cells["path"])
        if file is None:
            absent = missing(path.parent / cells["path"][:255], f"{where}: the picture")
            raise CapsjaxError(f"{absent} Paths start from the CSV file's folder.")
        split = split_names.get(cells["split"].lower()) if "split" in cells else "train"
        if split is None:
            raise CapsjaxError(f"{where}: {unknown('split', cells['split'], split_names)}")
        label = _label(cells["label"])
        line, *earlier = seen.setdefault(os.path.normpath(file), (row.line, label, split))
        if line == row.line:
            group = cells.get("group")
            if group is not None:  # a picture without a group is a group of its own
                group = file if _NO_VALUE.fullmatch(group) else _label(group)
            splits.setdefault(split, []).append(Entry(file, label, group))
        elif earlier == [label, split]:
            repeats.append(row.line)
        else:
            raise CapsjaxError(
                f"{where} gives {cells['path']} another label or split than line {line}. Keep one."
            )
    class_names = ordered(label for _, label, _ in seen.values())
    _check_spellings(class_names, path)
    warnings = []
    heading = _Row(0, headings).cell(columns["label"])
    if heading and _key(heading) not in _HEADINGS["label"]:
        warnings.append(f"{path} has no heading 'label', so {heading!r} is taken as the label.")
    if repeats:
        warnings.append(
            f"Left out rows of {path} that repeat earlier ones: line {first_few(repeats)}."
        )
    return Listing(path, splits, class_names, warnings, len(repeats))
