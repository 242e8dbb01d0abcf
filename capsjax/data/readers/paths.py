"""Which reader a path needs. A folder may hold class folders, tables or arrays."""

import fnmatch
import glob
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from capsjax.config.schema import COLUMN_KEYS, NONE, RECONSTRUCTION, DataConfig
from capsjax.data.images.finding import absolute, missing, no_images, separate_images, walk
from capsjax.data.questions import MissingColumn, Readings, Unclear
from capsjax.data.readers.array_files import ARRAY_ENDINGS, is_inputs, is_labels, read_array_files
from capsjax.data.readers.cells import TABLE_ENDINGS
from capsjax.data.readers.finder import Finder
from capsjax.data.readers.folders import read_folders, read_layout, relative
from capsjax.data.readers.layouts import folder_of, folders_of, pattern_of, suggested_roles
from capsjax.data.readers.patterns import parts_of
from capsjax.data.readers.sheets import Sheet, open_sheet
from capsjax.data.readers.tables import read_tables
from capsjax.data.source import ANY, UNLABELLED, Listing, Request, Source, split_of
from capsjax.errors import CapsjaxError, first_few

# other files that may hold labels
_STORES = (*ARRAY_ENDINGS, ".json", ".xml", ".pkl", ".xls", ".ods")
_MOST_STORES = 20  # any more are probably one file per image
_ADVICE = {
    (".zip", ".tar", ".tgz", ".gz", ".7z", ".rar"): "Unpack it, and give the folder.",
    (".npy",): "Give the folder that holds it and its labels, as x_train.npy and y_train.npy.",
    (".xls", ".ods", ".numbers"): "Save the sheet as .xlsx or as CSV UTF-8.",
}


def table_keys(config: DataConfig) -> list[str]:
    keys = (*COLUMN_KEYS, "image_dir", "encoding")
    given = [key for key in keys if getattr(config, key) not in ("", NONE)]
    return given + ["label_column"] * (config.label_column == NONE)  # a table without its labels


def read_path(path: Path, config: Request) -> Listing:
    finder = Finder(absolute(config.image_dir or (path if path.is_dir() else path.parent)))
    if not finder.root.is_dir():
        raise missing(finder.root, "The folder data.image_dir")
    if path.is_dir():
        return _read_folder(path, config, finder)
    if config.pattern:
        raise CapsjaxError(f"data.pattern is for a folder, and {path} is none.")
    ending = path.suffix.lower()
    if ending in ARRAY_ENDINGS or (ending == ".npy" and config.task == RECONSTRUCTION):
        return read_array_files([path], path.parent, config)
    if ending in TABLE_ENDINGS:
        return read_tables({path: "train"}, config, finder)
    mend = next((advice for endings, advice in _ADVICE.items() if ending in endings), "")
    raise CapsjaxError(f"{path} is not a folder, a table or a file of arrays. {mend}".strip())


def _read_folder(root: Path, config: Request, finder: Finder) -> Listing:
    layout, is_banned = parts_of(config.pattern)
    files = list(walk(root))
    paths = dict(zip(files, relative(root, files), strict=True))
    images, others = separate_images(x for x in files if not is_banned(paths[x]))
    keys = table_keys(config)
    if layout.lower().endswith((*TABLE_ENDINGS, ".mat")):
        fits = re.compile(fnmatch.translate(layout), re.IGNORECASE).match
        if not (tables := [Path(x) for x in others if fits(paths[x]) or fits(_family(paths[x]))]):
            raise CapsjaxError(f"No table of {root} matches data.pattern {layout!r}.")
        return _read_tables(root, tables, images, config, finder)
    if layout and not images:
        raise CapsjaxError(f"data.pattern is for images or tables, and would do nothing in {root}.")
    if layout:
        if keys:
            raise CapsjaxError(f"data.{keys[0]} is for a table, and data.pattern reads none.")
        return _passing_over(read_layout(root, images, layout), others)
    folders = folders_of(paths[x] for x in images)
    has_classes = "{class}" in (roles := suggested_roles(folders))
    outer = [] if has_classes else [x for x in (*images, *others) if _is_outer(paths[x])]
    arrays = [Path(x) for x in outer if x.lower().endswith(ARRAY_ENDINGS)]
    npy = [Path(x) for x in outer if x.lower().endswith(".npy")]
    are_sets = all(is_inputs(x.stem) and not re.search(r"\d", x.stem) for x in npy)
    arrays = arrays or (npy if are_sets or any(is_labels(x.stem) for x in npy) else [])
    if arrays:
        unread = [x for x in others if Path(x) not in arrays]
        return _passing_over(read_array_files(arrays, root, config), unread)

    # A contest's sample submission has made-up labels.
    near = (x for x in others if paths[x].count("/") <= 3 and "submission" not in paths[x].lower())
    records = _records(near, images)
    kinds = {x: _kind(x, config, finder) for x in records}
    wanted = "paths" if has_classes or "paths" in kinds.values() else "values"
    tables = [table for table, kind in kinds.items() if kind == wanted]
    if tables and (keys or not has_classes):
        return _read_tables(root, tables, images, config, finder)
    if not images:
        raise no_images(root, others)
    if keys:
        raise MissingColumn(f"data.{keys[0]} is for a table, and none in {root} lists its images.")
    banned = f" {config.pattern}" if config.pattern else ""
    if config.task == RECONSTRUCTION and not tables:
        return _passing_over(_read_unlabelled(root, images, roles), others)
    by_folders = _outcome(read_folders, root, images, banned)
    if isinstance(by_folders, Unclear) and not (has_classes or config.task):
        readings = {"learning without labels": {"task": RECONSTRUCTION}}
        by_folders = Unclear(by_folders.cause, by_folders.readings | readings)
    by_tables = _outcome(_read_tables, root, tables, images, config, finder) if tables else None
    causes, readings = [], {}
    if by_tables is not None and not _repeats(by_tables, by_folders):
        causes, readings = _table_readings(root, tables, by_tables)
    read = {table.stem for table in tables}  # train.json beside train.txt says the same
    if unread := [x for x in records if x.stem not in read and _may_state_more(x, len(folders))]:
        causes.append(
            f"Labels or splits may be stated in {first_few(unread, 3)}, where no table of the "
            "images is found. To use them, write a CSV file with a path, a label and a split a row."
        )
    if causes:
        own = {"their names as classes": {"pattern": pattern_of(roles) + banned}}
        for meaning, flags in getattr(by_folders, "readings", own).items():
            readings[f"the folders alone, without any listed splits or groups: {meaning}"] = flags
        raise Unclear(" ".join(causes), readings)
    if isinstance(by_folders, CapsjaxError):
        raise by_folders
    return _passing_over(by_folders, others)


def _read_unlabelled(root: Path, files: list[str], roles: list[str]) -> Listing:
    """Every image, in the split that its folders state. A class folder is not taken for a group."""
    found: dict[str, dict[str, str]] = {}
    for file, path in zip(files, relative(root, files), strict=True):
        names = dict(zip(roles, folder_of(path), strict=False))
        split = split_of(names.get("{split}", "")) or "train"
        split = "train" if split == UNLABELLED else split
        found.setdefault(split, {})[file] = names.get("{class}") or ANY
    sources = [Source(str(root), x, [*y], [*y.values()]) for x, y in found.items()]
    return Listing(sources, are_folders=True)


def _records(files: Iterable[str], images: list[str]) -> list[Path]:
    """The files that may describe the whole dataset, as opposed to one image each."""
    stems = {file.rpartition(".")[0] for file in images}
    paths = [Path(x) for x in files if x.rpartition(".")[0] not in stems]
    stored = [x for x in paths if x.suffix.lower() in _STORES]
    tables = [x for x in paths if x.suffix.lower() in TABLE_ENDINGS]
    return tables + stored * (len(stored) <= _MOST_STORES)


def _may_state_more(file: Path, folders: int) -> bool:
    """Whether a file may hold labels or splits. A short one is taken for a list of classes."""
    if not (split_of(file.stem) or re.search("(?i)label|anno|split|truth", file.stem)):
        return False
    with suppress(OSError), file.open("rb") as content:
        start = content.read(2**22)
        is_text = file.suffix.lower() in (".json", ".txt", ".csv", ".tsv", ".jsonl")
        return not is_text or max(start.count(b"\n"), start.count(b",")) > 4 * folders + 4
    return False


def _table_readings(
    root: Path, tables: list[Path], by_tables: Listing | CapsjaxError
) -> tuple[list[str], dict[str, Mapping[str, str]]]:
    names = first_few(relative(root, list(map(str, tables))), 3)
    causes = [f"The images of {root} lie in folders, and are also listed in {names}."]
    theirs: Readings = {"its labels": {}}
    if isinstance(by_tables, Unclear):
        theirs = by_tables.readings
    elif isinstance(by_tables, CapsjaxError):
        causes.append(str(by_tables))
    readings = {}
    for meaning, keys in list(theirs.items())[:6]:
        # Setting any table key makes the tables the source.
        more = {} if {"label_column", "pattern"} & {*keys} else {"image_dir": str(root)}
        readings[f"the table, with {meaning}"] = {**more, **keys}
    return causes, readings


def _passing_over(listing: Listing, files: Sequence[object]) -> Listing:
    notes = [f"These files are not read: {first_few(files, 3)}."] if files else []
    return listing._replace(notes=(*listing.notes, *notes))


def _is_outer(path: str) -> bool:
    return all(map(split_of, path.split("/")[:-1]))


def _outcome(read: Callable[..., Listing], *arguments: Any) -> Listing | CapsjaxError:
    try:
        return read(*arguments)
    except CapsjaxError as error:
        return error


def _kind(table: Path, config: Request, finder: Finder) -> str | None:
    """Whether a table holds "paths" of existing images, "values", or neither (None)."""
    if table.suffix.lower() not in (*TABLE_ENDINGS, ".mat"):
        return None
    for encoding in (config.encoding, "latin-1"):
        with suppress(CapsjaxError):
            sheet = open_sheet(table, DataConfig(encoding=encoding), finder)
            if not sheet.names_files:
                return "values" if table.suffix.lower() in TABLE_ENDINGS else None
            cells = sheet.column(sheet.inputs[0])[:50]
            found = (
                finder.anywhere(Path(x).name) or finder.anywhere(x, folders=True) for x in cells
            )
            return "paths" if any(found) and not _is_legend(sheet, finder) else None
    return None


def _is_legend(sheet: Sheet, finder: Finder) -> bool:
    """Whether a sheet only lists or numbers folders. Its numbers may also match image names."""
    numbers = [*map(str, range(len(sheet.lines) + 1))]
    columns = map(sheet.column, range(len(sheet.headings)))
    rest = [x for x in columns if any(x) and x not in (numbers[1:], numbers[:-1])]
    if split_of(sheet.path.stem) or len(rest) != 1 or len({*rest[0]}) < len(sheet.lines):
        return False
    return all(finder.anywhere(name, folders=True) for name in rest[0])


def _family(path: str) -> str:
    """The pattern that sibling tables share: lists/{split}1.txt, for train1.txt and test1.txt."""
    words = re.split("([A-Z]?[a-z]+|[A-Z]+(?![a-z]))", path)
    return "".join("{split}" if split_of(word) else word for word in words)


def _read_tables(
    root: Path, tables: list[Path], images: list[str], config: Request, finder: Finder
) -> Listing:
    """Reads one table per split or per folder. If more tables compete, the user must choose."""
    splits = {x: split_of(x.stem) or split_of(str(x.parent.relative_to(root))) for x in tables}
    chosen = {x: split for x, split in splits.items() if split not in (None, UNLABELLED)}
    if "train" not in chosen.values():
        chosen = {table: chosen.get(table, "train") for table in tables}
    homes = [(table.parent, split) for table, split in chosen.items()]
    every = f"*{tables[0].suffix}"  # tables of values may each hold a subject or a class
    may_join = not images and len(tables) == len([*root.rglob(every)])
    if len(set(homes)) < len(homes) and not (may_join and "*" in parts_of(config.pattern)[0]):
        trained = relative(root, [str(x) for x in chosen if chosen[x] == "train"])
        sizes = Counter(map(_family, relative(root, list(map(str, chosen)))))
        # Offer each table with its siblings for the other splits, unless those are the ambiguity.
        names = (_family(x) if 1 < sizes[_family(x)] < len(chosen) else x for x in trained)
        readings = {name: {"pattern": glob.escape(name)} for name in names}
        readings = {"all of them together": {"pattern": every}} | readings if may_join else readings
        raise Unclear(f"Several tables in {root} list its examples.", readings)
    listing = read_tables(chosen, config, finder)
    listed = {file for source in listing.sources if source.are_files for file in source.inputs}
    if listed and (rest := [x for x in images if x not in listed]):
        note = f"Left out {len(rest):,} images that no table labels: {first_few(rest, 3)}."
        listing = listing._replace(notes=(*listing.notes, note), left_out=len(rest))
    return _passing_over(listing, [x for x in tables if x not in chosen])


def _repeats(table: Listing | CapsjaxError, folders: Listing | CapsjaxError) -> bool:
    """Whether a table only repeats the folders' splits and classes, perhaps under other names."""
    if isinstance(table, CapsjaxError) or isinstance(folders, CapsjaxError):
        return False
    known = {
        file: (x.split, label)
        for x in folders.sources
        for file, label in zip(x.inputs, x.labels, strict=True)
    }
    pairs = set()
    for source in table.sources:
        for file, label in zip(source.inputs, source.labels, strict=True):
            if file not in known or source.split not in ("train", known[file][0]):
                return False
            pairs.add((label, known[file][1]))
    is_renaming = all(len(set(names)) == len(pairs) for names in zip(*pairs, strict=True))
    return is_renaming and not any(any(x.groups or ()) for x in table.sources)
