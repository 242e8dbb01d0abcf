"""Signals and images that a table holds in its own cells."""

import itertools
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from capsjax.config.schema import DataConfig
from capsjax.data.classes import NO_VALUE, NUMBER
from capsjax.data.dataset import Layout
from capsjax.data.frames import FIRST_PLACES, TRUTHS, as_bytes, as_examples, check_filled, family_of
from capsjax.data.images.finding import exists, missing
from capsjax.data.readers.cells import LEAST_VALUES, clean, key_of
from capsjax.data.readers.finder import Finder
from capsjax.data.readers.sheets import Sheet, leaving_out, open_sheet
from capsjax.data.targets import check_thousands
from capsjax.errors import CapsjaxError, first_few


def laid_out(sheet: Sheet, channels: list[list[int]], layout: Layout) -> list[list[int]]:
    """The sheet's `channels` in the training table's order, or [] if their headings cannot tell.

    Refuses a sheet that has only some of that table's inputs.
    """
    given = [*itertools.chain(*layout)]
    plain = key_of if len({*map(key_of, given)}) == len(given) else str
    headings, wanted = [*map(plain, sheet.headings)], [*map(plain, given)]
    names, families = {*wanted}, [*dict.fromkeys(map(family_of, wanted))]
    # A bare number may be a column's place in a table without headings, and so its label's.
    known = ((at, x) for at, x in enumerate(headings) if x in names)
    named = (at for at, x in known if not (x.isdigit() and any(map(clean, sheet.cells[:, at]))))
    kin = {at for at in itertools.chain(named, *channels) if family_of(headings[at]) in families}
    places = {headings[at]: at for at in kin}
    if places.keys() == names and len(kin) == len(wanted) == len(names):
        return [[places[plain(heading)] for heading in channel] for channel in layout]
    found = {*map(family_of, places)}
    if found and (lacking := [x for x in given if family_of(plain(x)) not in found]):
        raise CapsjaxError(f"{sheet.path} lacks the training data's inputs {first_few(lacking)}.")
    by_family = {family_of(headings[channel[0]]): channel for channel in channels if channel}
    is_of_other_length = by_family.keys() == {*families} and len(families) == len(layout) > 1
    return [by_family[family] for family in families] if is_of_other_length else []


def rows_in(path: Path, config: DataConfig, layout: Layout) -> dict[int, Any]:
    """Each line's values, from a table that has the training table's inputs and needs no label."""
    if not exists(path):
        raise missing(path, "The table")
    given = [*itertools.chain(*layout)]
    column = given[0] if len(given) == 1 else ""  # of several lists, the one that was the input
    if 1 < len(given) < LEAST_VALUES:  # so few numbers are not taken unasked
        column = "*"
    sheet = open_sheet(path, replace(config, path_column=column), Finder(path.parent))
    # The training table had no headings, so nothing tells a label or an index from a value.
    are_places = any(given == [*map(str, range(x, x + len(given)))] for x in range(FIRST_PLACES))
    channels = laid_out(sheet, [sheet.inputs], layout)
    if not channels and are_places and len(sheet.inputs) == len(given):
        channels = [sheet.inputs]
    if not channels:
        mend = "and no other numbers" if are_places else "under the same headings"
        raise CapsjaxError(
            f"{path} needs the training table's {len(given):,} columns of values "
            f"({first_few(given)}) {mend}."
        )
    return dict(zip(sheet.lines, values_of(sheet, channels, config.axes), strict=True))


def values_of(sheet: Sheet, channels: list[list[int]], axes: str) -> Any:
    """The signals or images stored in the rows. `channels` lists each channel's columns."""
    columns = [at for channel in channels for at in channel]
    headings = [sheet.headings[at] for at in columns]
    if isinstance(sheet.cells[0, columns[0]], dict):  # as Hugging Face stores images in Parquet
        return [cell["bytes"] for cell in sheet.cells[:, columns[0]]]
    if sheet.has_lists:
        cells = zip(sheet.lines, *map(sheet.column, columns), strict=True)
        rows = [_in_lists(lists, headings[0], line, sheet) for line, *lists in cells]
        if len({row.shape for row in rows}) > 1:
            return rows
        if (values := np.stack(rows)).ndim > 2:
            return values
    else:
        values = _numbers(sheet.cells[:, columns], headings, sheet)
        if len(channels) == len(columns):
            check_filled(values, headings, lambda row: f"{sheet.path}, line {sheet.lines[row]}")
    return as_examples(as_bytes(values), channels, axes, is_image="pixel" in key_of(headings[0]))


def _in_lists(cells: list[str], heading: str, line: int, sheet: Sheet) -> np.ndarray:
    """One example. Several cells are its channels, and one cell may hold a list of lists."""
    lists = [x for cell in cells for x in re.split(r"\][\s,]*\[", cell)]
    words = (re.findall(r"[^][\s,]+", x) for x in lists)
    parts = [_numbers(np.array(x, object)[:, None], [heading], sheet)[:, 0] for x in words]
    if len({*map(len, parts)}) > 1 or any(re.search(r"\[\s*\[\s*\[", x) for x in cells):
        raise CapsjaxError(f"{sheet.path}, line {line} needs flat lists of values of one length.")
    if len(cells) > 1:
        return np.stack(parts, -1)[None]
    return np.stack(parts) if len(parts) > 1 else parts[0]


def _numbers(cells: Any, headings: Sequence[str], sheet: Sheet) -> np.ndarray:
    """The values of `cells` [rows, columns]. Yes and no are 1 and 0."""
    with suppress(ValueError, TypeError):
        return np.array(cells, np.float32)
    texts = np.vectorize(clean, [object])(cells)
    words = {x: TRUTHS.get(x.lower(), np.nan) for x in texts.flat if not NUMBER.fullmatch(x)}
    if wrong := [x for x in words if not (NO_VALUE.fullmatch(x) or x.lower() in TRUTHS)]:
        heading = headings[int((texts == wrong[0]).any(0).argmax())]
        raise CapsjaxError(
            f"{sheet.path} has {wrong[0]!r} among its values, which is no number. Mend the column "
            f"{heading!r}, or leave it out with {leaving_out([heading])!r} in data.path_column."
        )
    check_thousands(texts.T.tolist(), sheet.path)
    return np.vectorize(
        lambda x: words[x] if x in words else float(x.replace(",", ".")), [np.float32]
    )(texts)
