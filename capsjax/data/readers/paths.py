"""Which reader a path needs. A folder may hold class folders, tables or arrays."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from capsjax.config.schema import NONE, RECONSTRUCTION, DataConfig
from capsjax.data.images.finding import absolute, missing, no_pictures, separate_pictures, walk
from capsjax.data.questions import Readings, Unclear
from capsjax.data.readers.array_files import ARRAY_ENDINGS, is_labels, read_array_files
from capsjax.data.readers.cells import TABLE_ENDINGS
from capsjax.data.readers.finder import Finder
from capsjax.data.readers.folders import read_folders, read_layout, relative
from capsjax.data.readers.layouts import folder_of, folders_of, pattern_of, suggested_roles
from capsjax.data.readers.patterns import parts_of
from capsjax.data.readers.sheets import MissingColumn, open_sheet
from capsjax.data.readers.tables import read_tables
from capsjax.data.source import ANY, UNLABELLED, Listing, Request, Source, split_of
from capsjax.errors import CapsjaxError, first_few

_COLUMN_KEYS = ("path_column", "label_column", "split_column", "group_column")
_ADVICE = {
    (".zip", ".tar", ".tgz", ".gz", ".7z", ".rar"): "Unpack it, and give the folder.",
    (".npy",): "Give the folder that holds it and its labels, as x_train.npy and y_train.npy.",
    (".xls", ".ods", ".numbers"): "Save the sheet as .xlsx or as CSV UTF-8.",
}


def table_keys(config: DataConfig) -> list[str]:
    keys = (*_COLUMN_KEYS, "image_dir", "encoding")
    return [key for key in keys if getattr(config, key) not in ("", NONE)]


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
    images, others = separate_pictures(x for x in files if not is_banned(paths[x]))
    keys = table_keys(config)
    if layout and images:
        if keys:
            raise CapsjaxError(f"data.{keys[0]} is for a table, and data.pattern reads none.")
        return _passing_over(read_layout(root, images, layout), others)
    roles = suggested_roles(folders_of(paths[x] for x in images))
    has_classes = "{class}" in roles
    outer = [] if has_classes else [x for x in (*images, *others) if _is_outer(paths[x])]
    arrays = [Path(x) for x in outer if x.lower().endswith(ARRAY_ENDINGS)]
    npy = [Path(x) for x in outer if x.lower().endswith(".npy")]
    arrays = arrays or (npy if any(is_labels(x.stem) for x in npy) else [])
    if arrays:
        return read_array_files(arrays, root, config)

    stems = {file.rpartition(".")[0] for file in images}  # a file beside each image is no table
    kinds = {
        Path(file): _kind(Path(file), config, finder)
        for file in others
        if file.lower().endswith(TABLE_ENDINGS)
        and file.rpartition(".")[0] not in stems
        and paths[file].count("/") <= 3
        and "submission" not in paths[file].lower()  # whose labels are made up
    }
    wanted = "paths" if has_classes or "paths" in kinds.values() else "values"
    tables = [table for table, kind in kinds.items() if kind == wanted]
    if tables and (keys or not has_classes):
        return _read_tables(root, tables, config, finder)
    if not images:
        raise no_pictures(root, others)
    if keys:
        raise MissingColumn(f"data.{keys[0]} is for a table, and none in {root} lists its images.")
    banned = f" {config.pattern}" if config.pattern else ""
    if config.task == RECONSTRUCTION and not tables:
        return _passing_over(_read_unlabelled(root, images, roles), others)
    by_folders = _outcome(read_folders, root, images, banned)
    if isinstance(by_folders, Unclear) and not (has_classes or config.task):
        readings = {"learning without labels": {"task": RECONSTRUCTION}}
        by_folders = Unclear(by_folders.cause, by_folders.readings | readings)
    by_tables = _outcome(_read_tables, root, tables, config, finder) if tables else None
    if by_tables is not None and not _repeats(by_tables, by_folders):
        own = {"their names as classes": {"pattern": pattern_of(roles) + banned}}
        raise _question(root, tables, by_tables, getattr(by_folders, "readings", own))
    if isinstance(by_folders, CapsjaxError):
        raise by_folders
    return _passing_over(by_folders, others)


def _read_unlabelled(root: Path, files: list[str], roles: list[str]) -> Listing:
    """Every image, in the split that its folders state. A class folder is not taken for a group."""
    found: dict[str, dict[str, str]] = {}
    for file, path in zip(files, relative(root, files), strict=True):
        names = dict(zip(roles, folder_of(path), strict=False))
        split = split_of(names.get("{split}", ""))
        split = "train" if split in (None, UNLABELLED) else split
        found.setdefault(split, {})[file] = names.get("{class}", ANY)
    sources = [Source(str(root), x, [*y], [*y.values()]) for x, y in found.items()]
    return Listing(sources, are_folders=True)


def _question(
    root: Path, tables: list[Path], by_tables: Listing | CapsjaxError, by_folders: Readings
) -> Unclear:
    names = first_few(relative(root, list(map(str, tables))), 3)
    cause = f"The images of {root} lie in folders, and are also listed in {names}."
    theirs: Readings = {"its labels": {}}
    if isinstance(by_tables, Unclear):
        theirs = by_tables.readings
    elif isinstance(by_tables, CapsjaxError):
        cause += f" {by_tables}"
    readings = {}
    for meaning, keys in list(theirs.items())[:6]:
        # Any key of a table's makes the tables the source.
        more = {} if "label_column" in keys else {"image_dir": str(root)}
        readings[f"the table, with {meaning}"] = {**more, **keys}
    return Unclear(cause, readings | {f"the folders, and {x}": y for x, y in by_folders.items()})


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
    """ "paths" of images that are there, or "values". Latin-1 reads any bytes, which shows that."""
    for encoding in (config.encoding, "latin-1"):
        with suppress(CapsjaxError):
            sheet = open_sheet(table, DataConfig(encoding=encoding), finder)
            if not sheet.names_files:
                return "values"
            cells = sheet.column(sheet.inputs[0])[:50]
            found = (
                finder.anywhere(Path(x).name) or finder.anywhere(x, folders=True) for x in cells
            )
            return "paths" if any(found) else None
    return None


def _read_tables(root: Path, tables: list[Path], config: Request, finder: Finder) -> Listing:
    """Those of each split, or of each folder. Among any others the user must choose."""
    splits = {x: split_of(x.stem) or split_of(str(x.parent.relative_to(root))) for x in tables}
    chosen = {x: split for x, split in splits.items() if split not in (None, UNLABELLED)}
    if "train" not in chosen.values():
        chosen = {table: chosen.get(table, "train") for table in tables}
    homes = [(table.parent, split) for table, split in chosen.items()]
    if len(set(homes)) < len(homes):
        keys = {"image_dir": str(finder.root)}
        readings = {x.name: {"source": str(x), **keys} for x in chosen if chosen[x] == "train"}
        raise Unclear(f"Several tables in {root} list its examples.", readings)
    return _passing_over(
        read_tables(chosen, config, finder), [x for x in tables if x not in chosen]
    )


def _repeats(table: Listing | CapsjaxError, folders: Listing | CapsjaxError) -> bool:
    """Whether a table says no more than the folders do: their splits, and their classes renamed."""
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
