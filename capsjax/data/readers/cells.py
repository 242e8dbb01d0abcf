"""The cells of a table, as spreadsheets save it and people type it."""

import codecs
import csv
import io
import itertools
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import webencodings

from capsjax.data.dataset import SPLIT_NAMES
from capsjax.data.groups import is_group_heading
from capsjax.data.images.finding import IMAGE_ENDINGS, plain_name
from capsjax.data.questions import Unclear
from capsjax.data.source import split_of
from capsjax.errors import CapsjaxError

TABLE_ENDINGS = (".csv", ".tsv", ".txt", ".jsonl", ".xlsx", ".parquet")
LEAST_VALUES = 8  # the fewest numbers in a row that is itself a signal or an image
_ENCODINGS = {
    **{"cp1252": "Western European", "cp1250": "Central European", "cp1251": "Cyrillic"},
    **{"gbk": "Chinese", "shift_jis": "Japanese", "cp949": "Korean"},
}
_ENDINGS = "|".join(map(re.escape, IMAGE_ENDINGS))
_LISTED = re.compile(rf"(.*(?:{_ENDINGS})\"?|\S+)(?:\s+(.+))?", re.IGNORECASE)
_R_CELL = r'(?:"[^"]*"|[-+.\de]+|NA|TRUE|FALSE)'
_R_ROW = re.compile(rf"{_R_CELL}(?: {_R_CELL})+ ?")


def is_image_name(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_ENDINGS)


def clean(cell: Any) -> str:
    if not isinstance(cell, str):
        cell = _as_list(cell)
        return "" if cell is None or cell != cell else str(cell)
    cell = cell.replace("\u200b", "").strip()
    is_formula = cell.startswith('="') and cell.endswith('"')  # ="007" stops spreadsheet conversion
    return plain_name(cell[2:-1] if is_formula else cell)


def key_of(heading: str) -> str:
    return re.sub(r"[\W_]", "", clean(heading).lower()) or clean(heading)


def _as_list(cell: Any) -> Any:
    if not isinstance(cell, np.ndarray):
        return cell
    return [*map(_as_list, cell)] if cell.dtype == object else cell.tolist()


def read_cells(path: Path, encoding: str) -> np.ndarray:
    """A table as a [lines, columns] object array for `clean`. Headings are an ordinary row."""
    return every_table(path, encoding)[0]


def every_table(path: Path, encoding: str) -> list[np.ndarray]:
    """The cells of the file's table, and then those of a workbook's other sheets."""
    import pandas as pd

    ending = path.suffix.lower()
    try:
        if ending == ".xlsx":
            sheets = _worksheets(path, pd)
            return [sheets.pop(_main_sheet(path, sheets)), *sheets.values()]
        if ending == ".parquet":
            table = _with_index(pd.read_parquet(path))
        elif ending == ".mat":
            import scipy.io

            stored = scipy.io.loadmat(path, simplify_cells=True)
            columns = {key: x for key, x in stored.items() if key[0] != "_"}
            structs = (x for x in columns.values() if isinstance(x, list))
            table = pd.DataFrame(next(structs, columns))
        elif ending == ".jsonl":
            text = io.StringIO(_text(path, encoding))
            table = pd.DataFrame([json.loads(line) for line in text if line.strip()], dtype=object)
        else:
            return [_delimited(_text(path, encoding), pd)]
        return [np.vstack([table.columns.to_numpy(object), table.to_numpy(object, na_value=None)])]
    except CapsjaxError:
        raise
    except Exception as error:  # each format has its own kinds
        reason = " ".join(str(error).split()).rstrip(".")
        hint = " Look for a stray quote." * isinstance(error, pd.errors.ParserError | csv.Error)
        raise CapsjaxError(f"Cannot read {path}: {reason}.{hint}") from None


def _with_index(table: Any) -> Any:
    """Makes columns of a data frame's index, if it holds text or IDs. Other numbers are no data."""
    for level, name in enumerate(table.index.names):
        cells, key = table.index.get_level_values(level), key_of(str(name))
        is_data = cells.dtype.kind == "O" or key.endswith("id") or is_group_heading(key)
        if (is_data or key == "label") and name not in table.columns:
            table.insert(0, name or f"index {level}", cells)
    return table


def _worksheets(path: Path, pd: Any) -> dict[str, np.ndarray]:
    """Each sheet's cells. A cell that is merged down a column belongs to all its rows."""
    with pd.ExcelFile(path, "openpyxl", engine_kwargs={"read_only": False}) as file:
        tables = pd.read_excel(file, None, header=None, dtype=object, keep_default_na=False)
        sheets = {name: table.to_numpy(object, copy=True) for name, table in tables.items()}
        for name, cells in sheets.items():
            for left, top, _, bottom in (x.bounds for x in file.book[name].merged_cells.ranges):
                merged = cells[top - 1 : bottom, left - 1 : left]
                merged[1:] = merged[:1]
    return sheets


def _main_sheet(path: Path, sheets: dict[str, np.ndarray]) -> str:
    """The first sheet that holds a table. Others may hold notes, but no further examples."""
    if len(sheets) == 1:
        return next(iter(sheets))
    if any(map(split_of, sheets)):
        raise CapsjaxError(f"{path} has a sheet for each split. Save each as a CSV file.")
    main = max(sheets, key=lambda name: len(sheets[name]) > 2 and sheets[name].shape[1] > 1)
    rows = {x: [frozenset(map(clean, row)) - {""} for row in y] for x, y in sheets.items()}
    images = {x: {*filter(is_image_name, itertools.chain(*y))} for x, y in rows.items()}
    for name in sheets:
        is_twin = any(len(row) > 1 and row in rows[main][:5] for row in rows[name][:5])
        # Sheets of values that have one shape may be a signal's channels.
        is_alike = sheets[name].shape == sheets[main].shape and not images[name]
        is_twin |= is_alike and len(rows[name][-1]) >= LEAST_VALUES
        has_more = 4 * len(images[name] - images[main]) > len(rows[main])
        if (is_twin and {*rows[name]} - {*rows[main]}) or (has_more and "mask" not in name.lower()):
            raise CapsjaxError(
                f"{path} has examples on the sheets {main!r} and {name!r}. Put those that you want "
                "on one sheet, and remove the other."
            )
    return main


def _text(path: Path, encoding: str) -> str:
    content, codec = path.read_bytes(), codecs.lookup(encoding or "utf-8")
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise CapsjaxError(f"{path} is a workbook or an archive. Name it .xlsx, or save it as CSV.")
    is_wide = content.count(0) > len(content) / 4  # UTF-16, which may lack its byte order mark
    try:
        text = webencodings.decode(content, webencodings.Encoding(codec.name, codec), "strict")[0]
        if text.count("\0") <= len(text) / 4:
            return re.sub("[\ufeff\x1a\0]", "", text)
    except UnicodeError:
        pass
    if encoding:
        raise CapsjaxError(f"{path} is not in the encoding {encoding}. Correct data.encoding.")
    names = {"utf-16-le": "UTF-16", "utf-16-be": "big-endian UTF-16"} if is_wide else _ENCODINGS
    readings = {f"{kind} text": {"encoding": name} for name, kind in names.items()}
    raise Unclear(f"{path} is not UTF-8. Save it as that, or name its encoding.", readings)


def _delimited(text: str, pd: Any) -> np.ndarray:
    """Parses the text with the delimiter that most often isolates an image's name in a cell.

    `csv.Sniffer` fails on titles and empty rows, and splits `a.png;cat, big` at the comma.
    """
    lines = re.split(r"\r\n|[\r\n]", text)

    def merit(delimiter: str) -> tuple[int, int]:
        rows = csv.reader(
            (x[:10_000] for x in lines[:500]), delimiter=delimiter, skipinitialspace=True
        )
        rows = [[*map(clean, row[:50])] for row in rows if len(row) > 1]
        return sum(any(map(is_image_name, row)) for row in rows), len(rows)

    delimiter = max("\t;,|", key=merit)
    if lines[0].startswith('"') and all(map(_R_ROW.fullmatch, filter(None, lines[:500]))):
        delimiter = " "  # R's default, with all text in quotes
    elif 2 * merit(delimiter)[1] < sum(map(bool, lines[:500])) and not merit(delimiter)[0]:
        rows = [_at_spaces(line.strip()) for line in lines]
        width = max(map(len, rows))
        # a heading row, perhaps without the path's
        for at, words in enumerate(map(str.split, lines[:5])):
            if (
                len(rows[at]) < width > 2
                and width - len(words) in (0, 1)
                and not is_image_name(words[0])
            ):
                rows[at] = [""] * (width - len(words)) + words
        return np.array([[*row, *[None] * (width - len(row))] for row in rows], object)
    width = 1 + max(line.count(delimiter) for line in lines)
    options = {"skipinitialspace": True, "skip_blank_lines": False, "na_filter": False}
    table = pd.read_csv(
        io.StringIO(text), sep=delimiter, names=range(width), dtype=object, **options
    )
    cells = table.to_numpy()
    if '"' in text and any(
        re.search(rf"(?i)[\r\n].*(?:{_ENDINGS})", x) for x in cells.flat if "\n" in x
    ):
        raise csv.Error("a cell runs on through later rows")
    return cells


def _at_spaces(line: str) -> list[str]:
    """Splits a line into a path and a label. A path with an extension may contain spaces."""
    if not (match := _LISTED.fullmatch(line)):
        return []
    path, label = ((cell or "").strip('"') for cell in match.groups())
    words = label.split()
    # A label may have several words, but further numbers or a split's name are further columns.
    numbers = sum(bool(re.fullmatch(r"[-+.\deE]+|NaN", word)) for word in words)
    are_numbers = numbers >= min(len(words), 7)
    is_more = words and (words[-1].lower() in (*SPLIT_NAMES, "split") or are_numbers)
    return [path, *words] if is_more else [path, label]
