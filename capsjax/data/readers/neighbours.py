"""Groups and splits that a second table, beside that of the labels, gives for the same images."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from capsjax.config.schema import NONE, DataConfig
from capsjax.data.groups import is_group_heading
from capsjax.data.questions import Unclear
from capsjax.data.readers.cells import is_image_name
from capsjax.data.readers.finder import Finder
from capsjax.data.readers.sheets import HEADINGS, Sheet, key_of, open_sheet
from capsjax.errors import CapsjaxError

_MOST_TABLES = 10  # any more are probably one file per image


def with_neighbours(sheet: Sheet, config: DataConfig, finder: Finder) -> Sheet:
    """Adds group and split columns from neighbouring tables, where the sheet lacks its own."""
    usual = {"group_column": is_group_heading, "split_column": HEADINGS["split"].__contains__}
    tables = sorted(set(sheet.path.parent.glob(f"*{sheet.path.suffix}")) - {sheet.path})
    neighbours, names = None, _names(sheet)
    for key, is_usual in usual.items():
        given = getattr(config, key)
        fits = key_of(given).__eq__ if given else is_usual
        if given == NONE or any(fits(key_of(heading)) for heading in sheet.headings):
            continue
        if neighbours is None:
            neighbours = _listing_most(names, tables[:_MOST_TABLES], config, finder)
        columns = ((x, at, y) for x in neighbours for at, y in enumerate(x.headings))
        if (found := next((x for x in columns if fits(key_of(x[2]))), None)) is None:
            continue
        other, at, heading = found
        if key == "split_column" and not given:
            readings = {"those splits": {key: heading}, "no stated splits": {key: NONE}}
            raise Unclear(f"{other.path} has splits for the images of {sheet.path.name}.", readings)
        cells = dict(zip(_names(other), other.cells[:, at], strict=True))
        wider = np.column_stack([sheet.cells, np.array([cells.get(x) for x in names], object)])
        sheet = replace(sheet, headings=[*sheet.headings, heading], cells=wider)
    return sheet


def _listing_most(
    names: list[str], tables: list[Path], config: DataConfig, finder: Finder
) -> list[Sheet]:
    found = []
    for path in tables:
        with suppress(CapsjaxError):  # not a table of images
            sheet = open_sheet(path, DataConfig(encoding=config.encoding), finder)
            if sheet.headings == ["1", "2"] and re.search("(?i)split|partition", path.stem):
                sheet = replace(sheet, headings=["path", "split"])
            if sheet.names_files and 10 * len({*names} - {*_names(sheet)}) <= len({*names}):
                found.append(sheet)
    return found


def _names(sheet: Sheet) -> list[str]:
    return [x.rpartition(".")[0] if is_image_name(x) else x for x in sheet.column(sheet.inputs[0])]
