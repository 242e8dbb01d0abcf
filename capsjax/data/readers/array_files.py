"""Images and labels in .npz, .npy, .h5 or .mat files. Nothing is unpickled."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from capsjax.config.schema import DataConfig
from capsjax.data.classes import ordered
from capsjax.data.groups import is_group_heading
from capsjax.data.questions import Unclear
from capsjax.data.readers.arrays import array_labels, with_class_names
from capsjax.data.readers.sheets import key_of
from capsjax.data.source import Listing, Source, name_splits, split_and_rest, split_of
from capsjax.errors import CapsjaxError, first_few

ARRAY_ENDINGS = (".npz", ".h5", ".hdf5", ".mat")
_LABELS, _IMAGES = {"label", "labels", "y", "target", "targets"}, {"x", "img", "imgs"}


def is_labels(name: str) -> bool:
    return bool(_LABELS & {*split_and_rest(name)[1]})


def read_array_files(paths: Sequence[Path], root: Path, config: DataConfig) -> Listing:
    """An array's split is in its key or, among several files, in its file's path from `root`."""
    sets: dict[tuple[str, str], dict[str, Any]] = {}
    class_names, unnamed = set(), []
    for path in paths:
        arrays, name = _arrays(path), str(path.relative_to(root).with_suffix(""))
        for key, array in arrays.items():
            key = key if len(arrays) > 1 else f"{name}/{key}".rstrip("/")
            if key_of(key).endswith("classnames"):
                class_names.add(tuple(array_labels(np.ravel(array), array.size, config, key)[0]))
                continue
            if not (split := split_of(key) or (len(paths) > 1 and split_of(name))):
                unnamed.append(path)
            # Files of one array each belong together, unless they are numbered apart.
            home = str(path) if len(arrays) > 1 else f"{root}/" + "".join(re.findall(r"\d", name))
            sets.setdefault((home.rstrip("/"), split or ""), {})[key] = array
    if len(paths) > 1 and unnamed and any(split for _, split in sets):
        raise CapsjaxError(f"Which split is {unnamed[0]}? Put train, val or test in its name.")
    if len(class_names) > 1:
        raise CapsjaxError(f"The class_names of the files in {root} differ.")
    sources, notes, columns, names = [], [], [], next(iter(class_names), ())
    has_training = any(split == "train" for _, split in sets)
    for (name, split), arrays in sets.items():
        if split or not has_training:  # beside test_images, plain images are the training split
            sources += _sources(name, split or "train", arrays, config, names, columns)
        notes += [f"These arrays of {name} are not used: {first_few(arrays)}."] * bool(arrays)
    if not sources:
        raise CapsjaxError(f"There are no pictures in {paths[0]}.")
    return Listing(sources, names or ordered(columns), tuple(notes), files=tuple(map(str, paths)))


def _sources(
    name: str,
    split: str,
    arrays: dict[str, Any],
    config: DataConfig,
    names: Any,
    columns: list[str],
) -> Iterator[Source]:
    """Takes what it uses out of `arrays`, and adds to `columns` the classes that are columns."""
    holds = f"{name} holds {first_few(arrays, 12)}."
    inputs = [key for key in arrays if not is_labels(key) and arrays[key].ndim > 1]
    if not inputs:
        raise CapsjaxError(
            f"{holds} Name the arrays 'images' and 'labels', or 'x_train' and so on."
        )
    # Masks may be as large, so a usual name comes first.
    images = arrays.pop(
        max(inputs, key=lambda x: ({*split_and_rest(x)[1]} <= _IMAGES, arrays[x].size))
    )
    roles = {
        key: "".join(split_and_rest(key.rpartition("/")[2])[1]).removesuffix("s") for key in arrays
    }
    groups = next((x for x in arrays if is_group_heading(roles[x])), None)
    splits = next((x for x in arrays if roles[x] in ("split", "subset", "partition")), None)
    spare = [x for x in arrays if x not in (groups, splits) and arrays[x].ndim <= 2]
    given = [
        x for x in spare if config.label_column and key_of(x).endswith(key_of(config.label_column))
    ]
    found = (
        given
        or [x for x in spare if is_labels(x)]
        or [x for x in spare if len(images) in arrays[x].shape]
    )
    if len(found) != 1:
        readings = {x: {"label_column": roles[x] if split_of(x) else x} for x in found}
        raise Unclear(f"{holds} Which are the labels?", readings)
    labels = np.asarray(arrays.pop(found[0]))
    if len(images) not in (*labels.shape[:1], labels.size) and images.shape[-1] == labels.size:
        images = np.moveaxis(images, -1, 0)  # as MATLAB's users stack them
    labels, used = array_labels(labels, len(images), config, name)
    if used and names and len(used) != len(names):
        raise CapsjaxError(
            f"{name} has {len(names)} class_names, but its labels have {len(used)} columns."
        )
    columns += used
    cells = {x: list(map(str, np.ravel(arrays.pop(x)).tolist())) for x in (groups, splits) if x}
    for key in (x for x in cells if len(cells[x]) != len(images)):
        raise CapsjaxError(f"{name} has {len(images):,} images but {len(cells[key]):,} {key}.")
    members = cells.get(groups or "")
    if members and roles[groups or ""] == "track":  # whose numbers start again in each class
        members = [f"{split}/{x!s:0>5}/{y:0>5}" for x, y in zip(labels, members, strict=True)]
    labels = with_class_names(labels, names, name) if names else labels
    if not splits:
        yield from [Source(name, split, images, labels, members)] * bool(labels)
        return
    for cell, part in name_splits(Counter(cells[splits]))[0].items():
        rows = np.flatnonzero(np.array(cells[splits]) == cell)
        yield Source(
            name,
            part,
            images[rows],
            [labels[x] for x in rows],
            members and [members[x] for x in rows],
        )


def _arrays(path: Path) -> dict[str, Any]:
    """Those of .npy and HDF5 files stay on disk."""
    try:
        if path.suffix.lower() == ".npy":
            return {"": np.load(path, mmap_mode="r")}
        if path.suffix.lower() == ".npz":
            with np.load(path) as archive:
                return dict(archive)
        import h5py
        import scipy.io

        if not h5py.is_hdf5(path):
            return {key: x for key, x in scipy.io.loadmat(path).items() if key[0] != "_"}
        file, keys = h5py.File(path), []
        file.visit(keys.append)
        arrays = {key: x for key in keys if isinstance(x := file[key], h5py.Dataset)}
        return {x: y[()].T for x, y in arrays.items()} if path.suffix.lower() == ".mat" else arrays
    except Exception as error:  # each format has its own kinds
        is_pickle = "allow_pickle" in str(error) or "Python objects" in str(error)
        reason = "it may hold pickled objects, which could run code" if is_pickle else error
        raise CapsjaxError(f"Cannot read {path}: {reason}. Save plain arrays again.") from None
