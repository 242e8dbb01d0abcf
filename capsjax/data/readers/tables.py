"""Tables of examples: with the images' paths, or with the values themselves."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from capsjax.config.schema import CLASS_TASKS, NONE, REGRESSION
from capsjax.data.classes import ROWS, names_in
from capsjax.data.groups import LEAST_GROUPS, NUMBERED_PERSON, divides, is_person_heading
from capsjax.data.questions import MissingColumn, Unclear
from capsjax.data.readers.cells import clean, is_image_name, key_of
from capsjax.data.readers.columns import Columns
from capsjax.data.readers.finder import Finder
from capsjax.data.readers.folders import relative
from capsjax.data.readers.inputs import channels_of, check_inputs
from capsjax.data.readers.layouts import folder_of, split_level, suggested_roles
from capsjax.data.readers.neighbours import with_neighbours
from capsjax.data.readers.sheets import Sheet, open_sheet
from capsjax.data.readers.values import laid_out, values_of
from capsjax.data.source import UNLABELLED, Label, Listing, Request, Source, split_of
from capsjax.errors import CapsjaxError, first_few

_KIND = re.compile("study|group|k?fold|session|series")  # every patient may have a first one
_STORAGE = re.compile(r"(?i)(part|images?|batch|shard|chunk)[\W_]*\d+$")


class _Row(NamedTuple):
    input: Any  # a file, or a row of the table's values
    label: Label | None
    split: str | None
    group: str | None
    line: int


def read_tables(tables: dict[Path, str], config: Request, finder: Finder) -> Listing:
    """Reads tables, given each one's split. Skips a held-out table that lacks the label column."""
    sources, notes, files, numbers = [], [], [], []
    names, layout, groups_by = (), config.layout, ""
    for path in sorted(tables, key=lambda path: tables[path] != "train"):
        sheet = open_sheet(path, config, finder)
        if sources and config.label_column not in ("", NONE) and not sheet.has(config.label_column):
            notes.append(f"{path} has no labels, so there is no {tables[path]} split from it.")
            continue
        sheet = with_neighbours(sheet, config, finder) if sheet.names_files else sheet
        # A small held-out table need not show that its column holds groups.
        shared = {"group_column": groups_by} if groups_by and sheet.has(groups_by) else {}
        columns = Columns(sheet, replace(config, **shared))
        # A table named for a split overrides any split in the images' folder names.
        is_whole = set(tables.values()) == {"train"} and split_of(path.stem) in (None, "train")
        rows = _rows(sheet, columns, None if is_whole else tables[path], config, finder)
        config = replace(config, label_column=columns.label_heading, task=columns.task)
        names, groups_by = names or columns.target_names, groups_by or columns.group_heading
        values = None
        if not sheet.names_files:
            found = channels_of(sheet, columns.values, columns.spare, config)
            channels = (known := laid_out(sheet, found, layout)) or found
            if not (sources or known):
                left = {*columns.spare, *columns.values} - {*itertools.chain(*channels)}
                unused = [sheet.headings[at] for at in sorted(left)]
                check_inputs(sheet, channels, unused, [x.label for x in rows], names, config)
                if unused:
                    notes.append(f"These columns of {path} are no input: {first_few(unused)}.")
            if not sources:
                layout = [[sheet.headings[at] for at in channel] for channel in channels]
            values = values_of(sheet, channels, config.axes)
            files.append(str(path))
        if sheet.names_files and config.task == REGRESSION:
            numbers += [sheet.headings[at] for at in columns.measurements()]
        views = columns.views()
        for split in dict.fromkeys(row.split for row in rows if row.split):
            own = [row for row in rows if row.split == split]
            inputs, labels, _, groups, lines = map(list, zip(*own, strict=True))
            if isinstance(values, np.ndarray):
                inputs = values[inputs]
            elif values is not None:
                inputs = [values[at] for at in inputs]
            own_views = [views[line] for line in lines if views]
            sources.append(Source(str(path), split, inputs, labels, groups, lines, views=own_views))
        notes += columns.notes
        if lines := [row.line for row in rows if not row.split]:
            notes.append(f"Left out rows of {path} that are in no split: line {first_few(lines)}.")
    if groups_by and not config.group_column:
        if regrouped := _by_people(groups_by, sources):
            sources = regrouped
        else:
            notes.append(f"The column {groups_by!r} gives the groups.")
    if {getattr(x.inputs, "dtype", None) for x in sources} == {np.dtype("u1"), np.dtype("f4")}:
        # Beside fractions, a table of 0 and 1 is black and white.
        sources = [replace(x, inputs=x.inputs.astype(np.float32)) for x in sources]
    return Listing(
        sources,
        notes=tuple(notes),
        files=tuple(files),
        task=config.task,
        target_names=names,
        label_column=config.label_column,
        layout=layout,
        other_numbers=tuple(numbers),
    )


def _rows(
    sheet: Sheet, columns: Columns, split: str | None, config: Request, finder: Finder
) -> list[_Row]:
    if sheet.rivals and (sheet.has_lists or not config.layout):
        raise _which_input(sheet)
    stated, folders = columns.splits(), []
    splits = stated or [split or "train"] * len(sheet.lines)
    places = enumerate(zip(splits, sheet.lines, strict=True))
    rows = [_Row(at, None, part, None, line) for at, (part, line) in places]
    if sheet.names_files:
        rows = _with_files(rows, sheet, finder, bool(config.image_dir), columns.notes)
        top = Path(os.path.commonpath([row.input for row in rows]))
        folders = list(map(folder_of, relative(top, [row.input for row in rows])))

    def names_at(level: int) -> list[str]:
        return ["".join(folder[level : level + 1]) for folder in folders]

    # Where no column gives the split or the label, the images' folders may.
    if not (stated or split) and (level := split_level(set(folders))) is not None:
        spoken = ("train" if x in (None, UNLABELLED) else x for x in map(split_of, names_at(level)))
        rows = [row._replace(split=part) for row, part in zip(rows, spoken, strict=True)]
    labels, roles = columns.labels(), suggested_roles(set(folders))
    if labels is None and "{class}" not in roles:
        if config.label_column == NONE:
            raise MissingColumn(
                f"With data.label_column=none, folders give the classes, but {sheet.path} does not "
                "list images in several folders."
            )
        cause = (
            f"{sheet.path} needs a column with the heading 'label'{sheet.listed}. Name yours with "
            "--config.data.label_column."
        )
        numbers = [] if config.task else [sheet.headings[at] for at in columns.measurements()]
        readings = {f"predicting {x}": {"label_column": x, "task": REGRESSION} for x in numbers}
        raise Unclear(cause, readings) if readings else MissingColumn(cause)
    by_line = dict(zip(sheet.lines, labels or (), strict=False))
    own = [by_line[row.line] for row in rows] if labels else names_at(roles.index("{class}"))
    classes = labels if columns.task in ("", *CLASS_TASKS) else None
    if classes and columns.is_label_guessed and "{class}" in roles:
        _check_rival_folders(own, names_at(roles.index("{class}")), columns.label_heading, sheet)
    groups = dict(zip(sheet.lines, columns.groups(classes), strict=False))
    rows = _in_parents(rows, own if classes else [None] * len(rows))
    rows = [
        _Row(row.input, label, row.split, groups.get(row.line) or row.group, row.line)
        for row, label in zip(rows, own, strict=True)
    ]
    return (
        _joined(rows, sheet, replace(config, task=columns.task), columns.notes)
        if sheet.names_files
        else rows
    )


def _by_people(heading: str, sources: list[Source]) -> list[Source]:
    """The sources grouped by the patients that the paths number, if a column divides those.

    Numbers that restart within the column's groups, as those of a video's people do, are no IDs.
    """
    if is_person_heading(key_of(heading)) or not all(x.are_files for x in sources):
        return []
    paths = [path for source in sources for path in source.inputs]
    labels = [label for source in sources for label in source.labels]
    groups = [group for x in sources for group in x.groups or [None] * len(x)]
    root = len(os.path.commonpath(paths))
    found = [NUMBERED_PERSON.search(path, root) for path in paths]
    people, count, classes = [x and int(x[1]) for x in found], len({*groups}), len({*labels})
    # Slides come first in their tiles' paths, and several make up each class.
    are_slides = count >= LEAST_GROUPS and 1 < classes <= count / 2 and not divides(labels, groups)
    are_slides &= not divides(groups, [x and x.string[: x.start()] for x in found])
    is_counter = _KIND.match(key_of(heading)) and count < len({*people}) and not are_slides
    are_above = is_counter or not divides(people, groups)
    if not (len({*people} - {None}) > 1 and are_above and divides(groups, people)):
        return []
    if all(found):
        return [replace(x, groups=[]) for x in sources]  # so the paths give them
    names: dict[int | None, str] = {int(x[1]): x[0] for x in found if x}
    either = (names.get(x, group) for x, group in zip(people, groups, strict=True))
    return [replace(x, groups=[*itertools.islice(either, len(x))]) for x in sources]


def _which_input(sheet: Sheet) -> Unclear:
    headings = [sheet.headings[at] for at in (*sheet.inputs, *sheet.rivals)]
    readings = {heading: heading for heading in headings}
    if not sheet.has_lists:
        ids = headings[len(sheet.inputs) :]
        readings = {f"the images that {x} names": x for x in ids}
        readings["the table's numbers"] = f"!{ids[0]}"
    elif not sheet.names_files:
        readings = {"all, as channels": ",".join(headings)} | readings
    cause = f"Several columns of {sheet.path} could be the input. Which is?"
    return Unclear(cause, {meaning: {"path_column": x} for meaning, x in readings.items()})


def _check_rival_folders(
    labels: Sequence[Label | None], folders: list[str], heading: str, sheet: Sheet
) -> None:
    """A column that varies within a folder may be a detail, such as the site or the viewpoint."""
    names = sorted(set(folders))
    if heading.isdigit() or not all(names) or all(map(_STORAGE.search, names)):
        return  # a plain list of paths and labels, or folders that are no classes
    if 1 < len(names) < len(set(zip(folders, labels, strict=True))):
        readings = {
            f"the column {heading}": {"label_column": heading},
            f"the folders {first_few(names, 3)}": {"label_column": NONE},
        }
        raise Unclear(f"{sheet.path} has no heading 'label'. What gives the classes?", readings)


def _in_parents(rows: list[_Row], labels: Sequence[Label | None]) -> list[_Row]:
    """Rows that name folders, such as a patient's studies, are grouped by the folders above."""
    if not any(row.group for row in rows):
        return rows
    parents = [str(Path(row.input).parent.parent) for row in rows]
    by_class = Counter(label for label, _ in set(zip(labels, parents, strict=True)))
    if min(by_class.values()) < LEAST_GROUPS:
        return rows
    return [row._replace(group=parent) for row, parent in zip(rows, parents, strict=True)]


def _with_files(
    rows: list[_Row], sheet: Sheet, finder: Finder, searches: bool, notes: list[str]
) -> list[_Row]:
    """Resolves each row to files. A row that names a folder gives all its images, as one group."""
    cells, home = sheet.column(sheet.inputs[0]), finder.root if searches else sheet.path.parent
    at_paths = [finder.at_path(cell, home) for cell in cells]
    # If any path exists as written, the others are missing files: do not search by name.
    searches = searches or not any(at_paths)
    found, comments = [], []
    for row, cell, files, first in zip(rows, cells, at_paths, sheet.column(0), strict=True):
        where = f"{sheet.path}, line {row.line}"
        # A label such as #1 does not start a comment.
        if first.startswith("#") and not files and (cell == first or not is_image_name(cell)):
            comments.append(row.line)
            continue
        if not cell:
            raise CapsjaxError(f"{where} has no path. Fill it in, or remove the row.")
        if not files and not searches:
            raise finder.missing(cell, where)
        files = files or finder.search(cell, map(clean, sheet.cells[row.input]), row.split, where)
        group = cell if len(files) > 1 else None
        found += [_Row(file, None, row.split, group, row.line) for file in files]
    if comments:
        notes.append(
            f"Left out rows of {sheet.path} that begin with #: line {first_few(comments)}."
        )
    if not found:
        raise CapsjaxError(f"There are no images in {sheet.path}, only comments.")
    return found


def _joined(rows: Sequence[_Row], sheet: Sheet, config: Request, notes: list[str]) -> list[_Row]:
    """Merges rows that name the same image."""
    kept: dict[str, _Row] = {}
    for row in rows:
        if (first := kept.setdefault(row.input, row)) is row:
            continue
        where = f"{sheet.path}, line {row.line} gives {Path(row.input).name}"
        if first.split != row.split:
            raise CapsjaxError(f"{where} another split than line {first.line}. Keep one.")
        if first.label != row.label:
            cause = f"{where} another label than line {first.line}. If that is a slip, keep one."
            if config.task not in ("", *CLASS_TASKS):
                raise CapsjaxError(cause)
            if config.label_separator in ("", NONE):
                raise Unclear(
                    cause, {"all the labels of an image's rows": {"label_separator": ROWS}}
                )
            names = {*itertools.chain(names_in(first.label), names_in(row.label))}
            is_dropped = None in (first.label, row.label)
            kept[row.input] = first._replace(label=None if is_dropped else tuple(sorted(names)))
    if repeats := len(rows) - len(kept):
        notes.append(f"{repeats:,} rows of {sheet.path} name an image again, which counts once.")
    return list(kept.values())
