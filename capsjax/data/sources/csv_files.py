"""A table of pictures and their labels."""

import os
import re
import shlex
from pathlib import Path

from capsjax.config.schema import DataConfig
from capsjax.data.classes import Label, ordered
from capsjax.data.dataset import SPLIT_NAMES
from capsjax.data.images.decoding import first_few
from capsjax.data.images.finding import absolute, missing
from capsjax.data.sources.csv_columns import Layout, find_layout, key_of
from capsjax.data.sources.csv_labels import (
    NO_VALUE,
    check_filled,
    check_spellings,
    plain_label,
    row_label,
)
from capsjax.data.sources.csv_pictures import Finder
from capsjax.data.sources.csv_rows import Row, is_picture, read_rows
from capsjax.data.sources.listings import Entry, Listing
from capsjax.errors import CapsjaxError, unknown

_IS_VALID = {"true": "validation", "1": "validation", "false": "train", "0": "train"}
_GROUP_LIKE = re.compile(
    "patient|subject|person|participant|case|lesion|study|series|session|slide|track|video|id$"
)


def list_table(path: Path, config: DataConfig) -> Listing:
    finder = Finder(absolute(config.image_dir) if config.image_dir else path.parent)
    if not finder.folder.is_dir():
        raise missing(finder.folder, "The folder data.image_dir")
    layout = find_layout(read_rows(path, config.encoding), path, config, finder)
    columns, headings, warnings = layout.columns, layout.headings, list(layout.warnings)
    body, comments = _without_comments(layout, finder)
    # If any path is right as written, a wrong one is a missing file, and no namesake may stand in.
    searches = config.image_dir or not any(finder.at_path(x.cell(columns["path"])) for x in body)
    is_flag = "split" in columns and key_of(headings[columns["split"]]) == "isvalid"
    split_names = _IS_VALID if is_flag else SPLIT_NAMES
    splits: dict[str, list[Entry]] = {}
    seen: dict[str, tuple[int, Label, str]] = {}
    repeats, rows = [], {}
    for row in body:
        where = f"{path}, line {row.line}"
        cells = {role: row.cell(column) for role, column in columns.items()}
        if len(headings) > max(columns.values()) and any(row.cells[len(headings) :]):
            raise CapsjaxError(f"{where} has more cells than headings. Quote a cell with a comma.")
        check_filled(cells["path"], "path", where)
        label = row_label(row, layout, config.label_separator, where)
        file = _picture(cells["path"], finder, bool(searches), where)
        split = split_names.get(cells["split"].lower()) if "split" in cells else "train"
        if split is None:
            raise CapsjaxError(f"{where}: {unknown('split', cells['split'], split_names)}")
        line, *earlier = seen.setdefault(os.path.normpath(file), (row.line, label, split))
        if line == row.line:
            group, rows[file] = cells.get("group"), row
            if group is not None:  # a picture without a group is a group of its own
                group = file if NO_VALUE.fullmatch(group) else plain_label(group)
            splits.setdefault(split, []).append(Entry(file, label, group))
        elif earlier == [label, split]:
            repeats.append(row.line)
        else:
            raise CapsjaxError(
                f"{where} gives {cells['path']} another label or split than line {line}. Keep one "
                "row a picture, with any further labels in its cell and data.label_separator set."
            )
    class_names = ordered(label for _, label, _ in seen.values())
    check_spellings(class_names, path)
    if searches and not config.image_dir and rows:
        homes = list(dict.fromkeys(str(Path(file).parent) for file in rows))
        warnings.append(
            f"The pictures of {path} were found in {first_few(homes)}. If others are meant, set "
            "data.image_dir."
        )
    if repeats:
        warnings.append(
            f"Left out rows of {path} that repeat earlier ones: line {first_few(repeats)}."
        )
    if comments:
        warnings.append(f"Left out rows of {path} that begin with #: line {first_few(comments)}.")
    warnings += _meaning_warnings(path, layout, splits, class_names)
    return Listing(path, splits, class_names, warnings, len(repeats), _group_hints(layout, rows))


def _without_comments(layout: Layout, finder: Finder) -> tuple[list[Row], list[int]]:
    """The rows, and the lines of comments. A label such as #1 begins no comment."""
    column = layout.columns["path"]
    marked = [row for row in layout.body if row.cells[0].startswith("#")]
    found = {row.line: row for row in marked if finder.at_path(row.cell(column))}
    is_usual = len(found) or len(marked) == len(layout.body)
    comments = {
        row.line
        for row in marked
        if row.line not in found and not (is_usual and column and is_picture(row.cell(column)))
    }
    return [row for row in layout.body if row.line not in comments], sorted(comments)


def _picture(cell: str, finder: Finder, searches: bool, where: str) -> str:
    if file := finder.at_path(cell) or (searches and finder.anywhere(cell, where)):
        return file
    absent = missing(finder.folder / cell[:255], f"{where}: the picture")
    raise CapsjaxError(
        f"{absent} Paths start from the CSV file's folder. For training, data.image_dir can name "
        "another, which is searched at any depth."
    )


def _meaning_warnings(
    path: Path, layout: Layout, splits: dict[str, list[Entry]], class_names: tuple[str, ...]
) -> list[str]:
    found = []
    if unused := [
        x for at in layout.one_hot if plain_label(x := layout.headings[at]) not in class_names
    ]:
        found.append(f"No row of {path} has the class {first_few(unused)}, which is left out.")
    if bare := [x.path for entries in splits.values() for x in entries if not x.label]:
        found.append(
            f"{len(bare):,} pictures of {path} have no label, and count as showing no class: "
            f"{first_few(bare)}. If their labels are unknown, remove their rows."
        )
    for column, heading in enumerate(layout.headings if "split" not in layout.columns else ()):
        cells = {row.cell(column).lower() for row in layout.body}
        if column not in layout.columns.values() and len(cells) > 1 and cells <= SPLIT_NAMES.keys():
            found.append(
                f"All rows of {path} are training data, though its column {heading!r} names "
                "splits. To use them, rename it 'split'."
            )
    trained = {entry.group for entry in splits.get("train", ())} - {None}
    for name in sorted(splits.keys() - {"train"}):
        if shared := sorted({str(x.group) for x in splits[name] if x.group in trained}):
            found.append(
                f"Groups of {path} are in both its train and {name} splits, which flatters the "
                f"scores: {first_few(shared)}."
            )
    return found


def _group_hints(layout: Layout, rows: dict[str, Row]) -> dict[str, dict[str, str]]:
    """For each unused column whose heading suggests groups, advice on it and each file's cell."""
    advice = "by the column {!r}. To keep them whole, set data.group_column={}"
    return {
        advice.format(heading, shlex.quote(heading)): {
            file: row.cell(column) or file for file, row in rows.items()
        }
        for column, heading in enumerate(layout.headings)
        if column not in layout.columns.values() and _GROUP_LIKE.search(key_of(heading))
    }
