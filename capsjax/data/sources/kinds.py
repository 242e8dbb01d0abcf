"""Which kind of source lies at a path."""

from pathlib import Path

from capsjax.config.schema import DataConfig
from capsjax.data.classes import check_classes
from capsjax.data.dataset import SourceSplits
from capsjax.data.images.finding import PICTURE_ENDINGS, RAW_ENDINGS, entries, is_folder, walk
from capsjax.data.images.formats import Resizing
from capsjax.data.sources.csv_files import list_table
from capsjax.data.sources.folders import check_depth, list_folder
from capsjax.data.sources.listings import Listing, from_listing
from capsjax.data.sources.npz import from_npz, npy_files
from capsjax.errors import CapsjaxError

TABLE_ENDINGS = (".csv", ".tsv", ".txt")
TABLE_KEYS = (
    *("path_column", "label_column", "group_column"),
    *("label_separator", "image_dir", "encoding"),
)


def find_source(path: Path, config: DataConfig, *, raw: bool) -> Listing | list[Path]:
    """The labelled pictures at a path, or its .npz files, or the folder of its .npy files."""
    if path.is_dir():
        inside = entries(path)
        archives = [Path(entry.path) for entry in inside if entry.name.lower().endswith(".npz")]
        folders = [entry.path for entry in inside if is_folder(entry)]
        if archives and not _any_inside(folders, PICTURE_ENDINGS):
            return archives
        if npy_files(path) and not _any_inside(folders, RAW_ENDINGS):
            return [path]
        return list_folder(path, raw=raw)
    ending = path.suffix.lower()
    if ending == ".npz":
        return [path]
    if ending in TABLE_ENDINGS:
        return list_table(path, config)
    if ending in (".zip", ".tar", ".tgz", ".gz", ".7z", ".rar"):
        mend = "Unpack it, and give the folder."
    elif ending == ".npy":
        mend = "Give the folder that holds it and its labels, as x_train.npy and y_train.npy."
    elif ending in (".xlsx", ".xls", ".ods", ".numbers"):
        mend = "Save the sheet as CSV UTF-8."
    else:
        mend = "It is one picture." if ending in PICTURE_ENDINGS else ""
    raise CapsjaxError(
        f"{path} is not a folder of class folders, a CSV file or an .npz file. {mend}".strip()
    )


def _any_inside(folders: list[str], endings: tuple[str, ...]) -> bool:
    return any(file.lower().endswith(endings) for folder in folders for file in walk(folder))


def read_path(path: Path, wanted: Resizing, config: DataConfig) -> SourceSplits:
    found = find_source(path, config, raw=wanted.is_raw)
    if not isinstance(found, Listing):
        return from_npz(found, wanted)
    if path.is_dir():
        check_depth(path)
    labels = {name: found.labels(listed) for name, listed in found.splits.items()}
    check_classes(found.class_names, labels, path)  # before the long part
    return from_listing(found, wanted)
