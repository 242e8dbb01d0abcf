"""A folder of class folders, with or without train, val and test folders above them."""

from pathlib import Path

from capsjax.data.classes import ordered
from capsjax.data.dataset import SPLIT_NAMES
from capsjax.data.images.decoding import first_few
from capsjax.data.images.finding import (
    entries,
    is_folder,
    no_pictures,
    plain_name,
    separate_pictures,
    walk,
)
from capsjax.data.sources.listings import Entry, Listing
from capsjax.errors import CapsjaxError


def _contents(folder: Path) -> tuple[list[Path], list[str]]:
    """The folders and the files directly inside."""
    found = entries(folder)
    folders = [Path(entry.path) for entry in found if is_folder(entry)]
    return folders, [entry.path for entry in found if not is_folder(entry)]


def _split_folders(root: Path, folders: list[Path]) -> dict[str, Path]:
    """The folders that are splits. One without folders inside may be a class, such as "train"."""
    named = [folder for folder in folders if folder.name.lower() in SPLIT_NAMES]
    if len(named) < len(folders) and not any(_contents(folder)[0] for folder in named):
        return {}
    splits = {}
    for folder in named:
        split = SPLIT_NAMES[folder.name.lower()]
        if splits.setdefault(split, folder) != folder:
            raise CapsjaxError(
                f"{root} has two {split} folders, {splits[split].name} and {folder.name}. Keep one."
            )
    return splits


def list_folder(root: Path) -> Listing:
    folders, files = _contents(root)
    homes = _split_folders(root, folders)
    unlabelled = []
    if homes:
        outside = [folder for folder in folders if folder not in homes.values()]
        unlabelled = files + [file for folder in outside for file in walk(folder)]

    splits: dict[str, list[Entry]] = {}
    class_names, others = set(), []
    for split, home in (homes or {"train": root}).items():
        class_folders, loose = _contents(home)
        unlabelled += loose
        for folder in class_folders:
            name = plain_name(folder.name)
            class_names.add(name)
            pictures, rest = separate_pictures(walk(folder))
            others += rest
            if pictures:
                splits.setdefault(split, []).extend(Entry(path, name) for path in pictures)

    strays, beside = separate_pictures(unlabelled)
    if not splits and not strays:
        raise no_pictures(root, beside + others)
    if not splits:
        tables = [file for file in beside if file.lower().endswith((".csv", ".tsv"))]
        table = tables[0] if tables else "a CSV file of paths and labels"
        raise CapsjaxError(
            f"The pictures in {root} have no labels. Put them in a folder for each class, or give "
            f"{table} instead."
        )
    warnings = []
    if strays:
        warnings.append(f"Left out pictures that are in no class folder: {first_few(strays)}.")
    if others:
        warnings.append(f"Passed over files that are not pictures: {first_few(others)}.")
    return Listing(root, splits, ordered(class_names), warnings, len(strays))


def check_depth(root: Path) -> None:
    """Refuses a folder that only wraps the data, as unpacking an archive often leaves."""
    folders, _ = _contents(root)
    if (
        len(folders) == 1
        and folders[0].name.lower() not in SPLIT_NAMES
        and _contents(folders[0])[0]
    ):
        raise CapsjaxError(
            f"There is only one class in {root}, {folders[0].name!r}. If the classes are inside "
            f"it, set data.source to {folders[0]}."
        )
