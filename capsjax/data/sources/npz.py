"""Images and labels in .npz files or a folder of .npy files, read in pieces and never unpickled."""

import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import IO

import numpy as np
from tqdm.auto import tqdm

from capsjax.data import cache
from capsjax.data.classes import Label, array_labels, label_names, ordered, positions
from capsjax.data.dataset import SPLIT_NAMES, SourceSplits, Split
from capsjax.data.images.conforming import (
    array_format,
    conform_batch,
    picture_shape,
    shape_warnings,
)
from capsjax.data.images.decoding import first_few
from capsjax.data.images.doubts import Doubts
from capsjax.data.images.finding import entries
from capsjax.data.images.formats import FormatRequest, PictureFormat
from capsjax.data.images.stacks import Images, chunk_length
from capsjax.errors import CapsjaxError

_ROLES = {
    **dict.fromkeys(("image", "images", "x", "data", "arr_0"), "images"),
    **dict.fromkeys(("label", "labels", "y", "target", "targets", "arr_1"), "labels"),
    **dict.fromkeys(("group", "groups"), "groups"),
    "track": "tracks",
}


@dataclass(frozen=True)
class _Part:
    """One split's share of one file."""

    path: Path
    split: str
    key: str
    shape: tuple[int, int, int]
    labels: Sequence[Label]
    used: tuple[str, ...]  # the names in the labels
    groups: list[str] | None
    class_names: tuple[str, ...] | None


# Opens each array of an archive, or of a folder, by its file name.
_Members = dict[str, Callable[[], IO[bytes]]]


@contextmanager
def _opened(path: Path) -> Iterator[_Members]:
    try:
        if path.is_dir():
            yield {file.name: partial(file.open, "rb") for file in npy_files(path)}
            return
        with zipfile.ZipFile(path) as archive:
            yield {name: partial(archive.open, name) for name in archive.namelist()}
    except CapsjaxError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OSError) as error:
        kind = ".npy files" if path.is_dir() else "an .npz file"
        raise CapsjaxError(f"Cannot read {path} as {kind}: {error}. Save it again.") from None


def npy_files(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in entries(folder) if entry.name.lower().endswith(".npy")]


def _header(file: IO[bytes], path: Path) -> tuple[tuple[int, ...], bool, np.dtype]:
    npy = np.lib.format
    first = npy.read_magic(file) == (1, 0)
    header = npy.read_array_header_1_0(file) if first else npy.read_array_header_2_0(file)
    if header[2].hasobject:
        raise CapsjaxError(
            f"{path} holds pickled objects in {file.name}, which could run code if loaded. "
            "Save plain arrays of numbers or strings."
        )
    return header


def _array(archive: _Members, key: str, path: Path) -> np.ndarray:
    with archive[key]() as file:
        shape, fortran, dtype = _header(file, path)
        return np.frombuffer(file.read(), dtype).reshape(shape, order="F" if fortran else "C")


def _split_in(name: str) -> str | None:
    words = re.findall(r"[a-z]+", name.lower())
    return next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), None)


def _parts(
    path: Path, default_split: str, wanted: FormatRequest, warnings: list[str]
) -> Iterator[_Part]:
    with _opened(path) as archive:
        keys = {key.lower().removesuffix(".npy"): key for key in archive}
        found: dict[str, dict[str, str]] = {}
        for name, key in keys.items():
            bare = "_".join(
                word for word in re.split("[-_](?!\\d)", name) if word not in SPLIT_NAMES
            )
            if bare in _ROLES:
                found.setdefault(_split_in(name) or default_split, {}).setdefault(_ROLES[bare], key)
        if not found or not all({"images", "labels"} <= set(roles) for roles in found.values()):
            raise CapsjaxError(
                f"{path} holds {', '.join(keys) or 'nothing'}. Name the arrays 'images' and "
                "'labels', or 'train_images', 'train_labels', 'test_images' and so on."
            )
        used = {key for roles in found.values() for key in roles.values()}
        if unused := [
            name for name, key in keys.items() if key not in used and name != "class_names"
        ]:
            warnings.append(
                f"These arrays of {path} are not used: {first_few(unused, 12)}. A split is read "
                "from names such as test_images and test_labels, and groups from 'groups'."
            )
        class_names = None
        if "class_names" in keys:
            given = _array(archive, keys["class_names"], path)
            class_names = tuple(label_names(given, given.size, f"class_names in {path}"))
        for split, roles in found.items():
            with archive[roles["images"]]() as file:
                stack_shape, _, dtype = _header(file, path)
            count, *shape = stack_shape or (0,)
            warnings += shape_warnings(tuple(shape), dtype, str(path))
            shape = picture_shape(tuple(shape), str(path), wanted)
            labels, used = array_labels(_array(archive, roles["labels"], path), count, str(path))
            groups = None
            if key := roles.get("groups") or roles.get("tracks"):
                groups = [str(group) for group in _array(archive, key, path).ravel().tolist()]
                if len(groups) != count:
                    raise CapsjaxError(f"{path} has {count:,} images but {len(groups):,} groups.")
                if "groups" not in roles:  # GTSRB's track numbers start again in each class
                    pairs = zip(labels, groups, strict=True)
                    groups = [f"{label!s:0>5}/{track:0>5}" for label, track in pairs]
            if count:
                yield _Part(path, split, roles["images"], shape, labels, used, groups, class_names)


def _pixels(
    parts: Sequence[_Part], picture_format: PictureFormat, doubts: Doubts
) -> Iterator[Images]:
    for part in tqdm(parts, "Reading", unit=" files", disable=None, leave=False, delay=1):
        with _opened(part.path) as archive, archive[part.key]() as file:
            (count, *shape), fortran, dtype = _header(file, part.path)
            # In Fortran order no picture is whole until the end of the file.
            step = (
                count if fortran else chunk_length(max(part.shape, picture_format.shape, key=prod))
            )
            for start in range(0, count, step):
                length = min(step, count - start)
                values = np.frombuffer(file.read(length * prod(shape) * dtype.itemsize), dtype)
                images = values.reshape((length, *shape), order="F" if fortran else "C")
                yield conform_batch(images, picture_format, str(part.path), doubts)


def _classes(parts: Sequence[_Part]) -> tuple[tuple[str, ...], Sequence[str]]:
    """The class names, and the label that stands for each."""
    used = ordered(part.used for part in parts)
    given = {part.class_names: part.path for part in parts if part.class_names}
    if not given:
        return used, used
    (class_names, path), *others = given.items()
    if others or len(set(class_names)) < len(class_names):
        raise CapsjaxError(f"The class_names of {path} repeat, or differ from another file's.")
    numbers = [str(position) for position in range(len(class_names))]
    for part in parts:
        if isinstance(part.labels[0], tuple) and len(part.used) != len(class_names):
            raise CapsjaxError(
                f"{path} has {len(class_names)} class_names, but the labels of {part.path} have "
                f"{len(part.used)} columns."
            )
    for labels in (numbers, class_names):
        if set(used) <= set(labels):
            return class_names, labels
    raise CapsjaxError(
        f"{path} has {len(class_names)} class_names, but labels from {used[0]} to {used[-1]}. "
        "Labels must be those names, or count them from 0."
    )


def from_npz(paths: Sequence[Path], wanted: FormatRequest) -> SourceSplits:
    """The splits in these files. Among several, a file's name may give its split."""

    def build(folder: Path) -> SourceSplits:
        splits_named = [_split_in(path.stem) if len(paths) > 1 else None for path in paths]
        if any(splits_named) and None in splits_named:
            raise CapsjaxError(
                f"Which split is {paths[splits_named.index(None)]}? Put train, val or test in its "
                "name, as in the files beside it."
            )
        warnings: list[str] = []
        parts = [
            part
            for path, split in zip(paths, splits_named, strict=True)
            for part in _parts(path, split or "train", wanted, warnings)
        ]
        if not parts:
            raise CapsjaxError(f"There are no pictures in {paths[0]}.")
        class_names, labels = _classes(parts)
        leading = [part for part in parts if part.split == "train"] or parts
        picture_format = array_format(wanted, [part.shape for part in leading])
        splits, doubts = {}, Doubts(wanted, picture_format)
        for name in dict.fromkeys(part.split for part in parts):
            own = [part for part in parts if part.split == name]
            groups = [group for part in own for group in part.groups or ()]
            if groups and not all(part.groups for part in own):
                raise CapsjaxError(f"Only some {name} files in {paths[0].parent} have groups.")
            splits[name] = Split(
                cache.store(folder / name, _pixels(own, picture_format, doubts), picture_format),
                positions((label for part in own for label in part.labels), labels),
                np.unique(groups, return_inverse=True)[1] if groups else None,
            )
        warnings = list(dict.fromkeys(warnings + doubts.warnings()))
        return SourceSplits(splits, class_names, picture_format, warnings)

    source = paths[0] if len(paths) == 1 else paths[0].parent
    files = npy_files(source) if paths[0].is_dir() else paths
    return cache.cached(("npz", str(source), wanted), cache.digest(map(cache.stamp, files)), build)
