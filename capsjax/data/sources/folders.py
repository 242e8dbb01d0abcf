"""A folder of class folders, with or without train, val and test folders above them."""

import itertools
import re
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
from capsjax.data.images.formats import NotPixels
from capsjax.data.sources.listings import Entry, Listing
from capsjax.errors import CapsjaxError

_SPLIT_WORDS = {
    **SPLIT_NAMES,
    **{"eval": "validation", "evaluation": "validation", "holdout": "test"},
    **dict.fromkeys(("pred", "predict", "prediction", "unlabeled", "unlabelled"), "unlabelled"),
}


def _contents(folder: Path) -> tuple[list[Path], list[str]]:
    """The folders and the files directly inside."""
    found = entries(folder)
    folders = [Path(entry.path) for entry in found if is_folder(entry)]
    return folders, [entry.path for entry in found if not is_folder(entry)]


def _names_inside(folder: Path) -> set[str]:
    return {plain_name(each.name) for each in _contents(folder)[0]}


def _split_and_rest(name: str) -> tuple[str | None, list[str]]:
    """The split that a name such as training_set, seg_test or TestData speaks of, and its rest."""
    words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    stems = [re.sub("(set|data|images)$", "", word) for word in words]
    split = next((_SPLIT_WORDS[stem] for stem in stems if stem in _SPLIT_WORDS), None)
    return split, [stem for stem in stems if stem and stem not in _SPLIT_WORDS]


def _split_within(name: str) -> str | None:
    return _split_and_rest(name)[0]


def _are_splits(first: Path, second: Path) -> bool:
    """toy_train and test_tube are classes. Splits are named alike, or hold the same classes."""
    (one, rest), (other, other_rest) = _split_and_rest(first.name), _split_and_rest(second.name)
    shared = _names_inside(_unwrapped(first)) & _names_inside(_unwrapped(second))
    return one == "train" != other and (rest == other_rest or bool(shared))


def _split_folders(root: Path, folders: list[Path]) -> dict[str, Path]:
    """The folders that are splits. One without folders inside may be a class, such as "train"."""
    named = {x: SPLIT_NAMES[x.name.lower()] for x in folders if x.name.lower() in SPLIT_NAMES}
    if len(named) < len(folders) and not any(map(_names_inside, named)):
        named = {}
    if "train" not in named.values():
        spoken = {x: split for x in folders if (split := _split_within(x.name))}
        if any(_are_splits(*pair) for pair in itertools.permutations(spoken, 2)):
            named = {folder: split for folder, split in spoken.items() if split != "unlabelled"}
    splits = {}
    for folder, split in named.items():
        if splits.setdefault(split, folder) != folder:
            raise CapsjaxError(
                f"{root} has two {split} folders, {splits[split].name} and {folder.name}. Keep one."
            )
    return {split: _unwrapped(folder) for split, folder in splits.items()}


def _unwrapped(folder: Path) -> Path:
    """Unpacking often leaves a split's classes in a second folder of its name."""
    inside = _contents(folder)[0]
    return inside[0] if [x.name for x in inside] == [folder.name] else folder


def _layout_warnings(root: Path, folders: list[Path]) -> list[str]:
    """Class folders that all hold the same folders may be splits, or may hold splits."""
    shared = set.intersection(*map(_names_inside, folders)) if len(folders) > 1 else set()
    if len(shared) < 2:
        return []
    return [
        f"The classes of {root} are taken to be {first_few([x.name for x in folders])}, though "
        f"each holds the folders {first_few(sorted(shared))}. If either are splits, arrange them "
        "as train/CLASS, val/CLASS and test/CLASS."
    ]


def list_folder(root: Path, *, raw: bool = False) -> Listing:
    folders, files = _contents(root)
    homes = _split_folders(root, folders)
    unlabelled = []
    if homes:
        outside = [
            folder
            for folder in folders
            if not any(x.is_relative_to(folder) for x in homes.values())
        ]
        unlabelled = files + [file for folder in outside for file in walk(folder)]

    splits: dict[str, list[Entry]] = {}
    class_names, others = set(), []
    for split, home in (homes or {"train": root}).items():
        class_folders, loose = _contents(home)
        unlabelled += loose
        for folder in class_folders:
            name = plain_name(folder.name)
            class_names.add(name)
            pictures, rest = separate_pictures(walk(folder), raw=raw)
            others += rest
            if pictures:
                splits.setdefault(split, []).extend(Entry(path, name) for path in pictures)

    strays, beside = separate_pictures(unlabelled, raw=raw)
    tables = [file for file in beside if file.lower().endswith((".csv", ".tsv"))]
    if not splits and any(file.lower().endswith(".npy") for file in others):
        raise NotPixels(f"The class folders of {root} hold .npy files")
    if not splits and not strays:
        raise no_pictures(root, beside + others)
    if not splits:
        tables.sort(key=lambda file: _split_within(Path(file).stem) != "train")
        table = tables[0] if tables else "a CSV file of paths and labels"
        raise CapsjaxError(
            f"The pictures in {root} have no labels. Put them in a folder for each class, or give "
            f"{table} instead."
        )
    warnings = [] if homes else _layout_warnings(root, folders)
    for split in sorted(homes.keys() - splits.keys()):
        theirs = [
            x
            for x in tables
            if split in (_split_within(Path(x).stem), _split_within(Path(x).parent.name))
        ]
        warnings.append(
            f"{homes[split]} has no pictures in class folders, so there is no {split} split. "
            "capsjax predict takes pictures without labels, and capsjax evaluate takes "
            f"{theirs[0] if theirs else 'a table of their labels'}."
        )
    if strays:
        warnings.append(f"Left out pictures that are in no class folder: {first_few(strays)}.")
    if others:
        warnings.append(f"Passed over files that are not pictures: {first_few(others)}.")
    return Listing(root, splits, ordered(class_names), warnings, len(strays))


def check_depth(root: Path) -> None:
    """Refuses a folder that only wraps the data, as unpacking an archive often leaves."""
    folders, _ = _contents(root)
    if len(folders) == 1 and not _split_folders(root, folders) and _contents(folders[0])[0]:
        raise CapsjaxError(
            f"There is only one class in {root}, {folders[0].name!r}. If the classes are inside "
            f"it, set data.source to {folders[0]}."
        )
