"""Images and labels in .npz, .npy, .h5 or .mat files. Nothing is unpickled."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from capsjax.config.schema import CLASS_TASKS, NONE, RECONSTRUCTION
from capsjax.data.classes import ordered
from capsjax.data.groups import group_column, group_name, is_group_heading, is_owner_heading
from capsjax.data.questions import MissingColumn, Unclear
from capsjax.data.readers.arrays import array_labels, with_class_names
from capsjax.data.readers.cells import key_of
from capsjax.data.readers.columns import stated_splits
from capsjax.data.readers.layouts import MASK_WORD
from capsjax.data.readers.selections import selected_splits, selections_among
from capsjax.data.readers.sheets import HEADINGS
from capsjax.data.source import ANY, Listing, Request, Source, split_and_rest, split_of
from capsjax.data.targets import array_targets, task_of_array
from capsjax.data.viewpoints import angle_of
from capsjax.errors import CapsjaxError, first_few

ARRAY_ENDINGS = (".npz", ".h5", ".hdf5", ".mat")
_LABELS, _IMAGES = {"label", "labels", "y", "target", "targets"}, {"x", "img", "imgs"}


def is_labels(name: str) -> bool:
    return bool(_LABELS & {*split_and_rest(name)[1]})


def is_inputs(name: str) -> bool:
    return {*split_and_rest(name)[1]} <= _IMAGES


def read_array_files(paths: Sequence[Path], root: Path, config: Request) -> Listing:
    """Lists the arrays. Their split comes from their key or, with several files, their path."""
    sets: dict[tuple[str, str], dict[str, Any]] = {}
    class_names, unnamed = set(), []
    for path in paths:
        arrays, name = _arrays(path), str(path.relative_to(root).with_suffix(""))
        file_split = split_of(name) if len(paths) > 1 else None
        selections = selections_among(arrays, file_split)
        inner = _labelled_groups(arrays)
        for key, array in arrays.items():
            key = key if len(arrays) > 1 else f"{name}/{key}".rstrip("/")
            if key_of(key).endswith("classnames"):
                class_names.add(tuple(array_labels(np.ravel(array), array.size, config, key)[0]))
                continue
            if not (split := (key not in selections and split_of(key)) or file_split):
                unnamed.append(path)
            # Files of one array each belong together, unless they are numbered apart.
            numbers = "".join(f"*{x}*" for x in re.findall(r"\d+", name))
            home = str(path) if len(arrays) > 1 or len(paths) == 1 else f"{root}/{numbers}"
            home += f"/{_parent(key)}" * (_parent(key) in inner)
            sets.setdefault((home.rstrip("/"), split or ""), {})[key] = array
    if len(paths) > 1 and unnamed and any(split for _, split in sets):
        raise CapsjaxError(f"Which split is {unnamed[0]}? Put train, val or test in its name.")
    if len(class_names) > 1:
        raise CapsjaxError(f"The class_names of the files in {root} differ.")
    names, has_training = next(iter(class_names), ()), any(split == "train" for _, split in sets)
    strays = (key for (_, split), own in sets.items() if not split for key in own)
    has_stray_labels = has_training and any(map(is_labels, strays))
    sources, notes, columns, part, groups_by, is_last = [], [], [], Listing([]), "", None
    for (name, split), arrays in sorted(sets.items(), key=lambda x: x[0][1] not in ("", "train")):
        is_bare = len(arrays) == 1 and is_inputs(*arrays) and config.task != RECONSTRUCTION
        if is_bare and sources and split not in ("", "train") and not has_stray_labels:
            notes.append(f"{first_few(arrays)} of {name} has no labels, so it is no {split} split.")
        elif split or not has_training:  # beside test_images, plain images are the training split
            keys = _keys(name, arrays, split, config, groups_by)
            groups_by = groups_by or _role(keys.groups)
            name = str(root / keys.images) if name.endswith("*") else name
            if keys.labels:
                both = arrays[keys.images], np.asarray(arrays[keys.labels])
                is_last = _are_stacked_last(*both, is_last, name)
                if is_last:
                    arrays |= {keys.images: np.moveaxis(both[0], -1, 0), keys.labels: both[1].T}
            part = _listing(name, split or "train", arrays, keys, config, names)
            config = replace(config, task=part.task or config.task)
            sources += part.sources
            notes += part.notes
            columns += part.class_names
        else:
            notes.append(f"These arrays of {name} are not used: {first_few(arrays)}.")
    if not sources:
        raise CapsjaxError(f"There are no images in {paths[0]}.")
    if names and not part.task:
        _check_names_or_indices(sources, names)
        sources = with_class_names(sources, names)
    names, files = names or ordered(columns), tuple(map(str, paths))
    return part._replace(sources=sources, class_names=names, notes=tuple(notes), files=files)


def _check_names_or_indices(sources: list[Source], names: tuple[str, ...]) -> None:
    """Refuses labels that may be either, where that changes a label's class."""
    used = {x for source in sources for x in {*source.labels} if isinstance(x, str)} - {"", "-1"}
    indices = {str(at): name for at, name in enumerate(names)}
    fit_both = used <= {*names} & indices.keys() and {*names} != indices.keys()
    if fit_both and any(indices[x] != x for x in used):
        raise CapsjaxError(
            f"The labels of {sources[0].name} may be its class_names, or count them from 0. Save "
            "each example's class name as its label, and leave out class_names."
        )


def _are_stacked_last(images: Any, labels: np.ndarray, others: bool | None, name: str) -> bool:
    """Whether the last axis counts the examples, as in MATLAB. If both fit, `others` decide."""
    is_first = len(images) in (*labels.shape[:1], labels.size)
    is_last = images.shape[-1] == labels.size or (
        len(images) not in labels.shape and labels.shape[1:] == images.shape[-1:]
    )
    are_both = is_first and is_last and len(images) == images.shape[-1] > 4
    if are_both and others is None and name.endswith(".mat"):
        raise CapsjaxError(
            f"The inputs of {name} have the shape {images.shape}, so the first or the last axis "
            "may count the examples. Save them as .npz, with the examples first."
        )
    return is_last and (not is_first or bool(others))


def _labelled_groups(arrays: dict[str, Any]) -> set[str]:
    """The groups of an HDF5 file that have inputs and labels of their own, as subjects do."""
    sizes = {_parent(key): arrays[key].size for key in arrays if _role(key) in _LABELS}
    found = sizes.keys() & {_parent(x) for x in arrays if arrays[x].ndim > 1 and not is_labels(x)}
    # Groups such as raw and filtered may hold the same examples.
    are_numbered = all(re.search(r"\d", parent) for parent in found)
    are_apart = are_numbered or len({sizes[parent] for parent in found}) > 1
    return found if len(found) > 1 and are_apart else set()


class _Keys(NamedTuple):
    images: str
    labels: str
    groups: str
    splits: str
    selections: tuple[str, ...]


def _listing(
    name: str,
    split: str,
    arrays: dict[str, Any],
    keys: _Keys,
    config: Request,
    names: tuple[str, ...],
) -> Listing:
    """The listing of one set of arrays. It names classes only if the labels are multi-hot."""
    images = arrays[keys.images]
    labels = np.asarray(arrays[keys.labels]) if keys.labels else np.zeros(len(images))
    is_named = keys.labels and not is_labels(keys.labels)
    headings = ("_".join(split_and_rest(keys.labels)[1]),) if is_named else ()
    marks = labels.shape[-1] if labels.size > len(images) and not names else 0
    if (task := task_of_array(labels, config)) in CLASS_TASKS:
        (labels, columns), targets = array_labels(labels, len(images), config, name), None
    else:
        targets = array_targets(labels, len(images), task, name)
        headings = names if names and len(names) == targets[:1].size else headings
        labels, columns = [ANY] * len(images), ()
    if columns and names and len(columns) != len(names):
        raise CapsjaxError(
            f"{name} has {len(names)} class_names, but its labels have {len(columns)} columns."
        )

    def cells(key: str) -> list[str]:
        if (size := arrays[key].size) == 1 and arrays[key].ndim != 1:  # one subject's file
            return _cells(arrays[key]) * len(images)
        if size != len(images):
            raise CapsjaxError(f"{name} has {len(images):,} images but {size:,} {key}.")
        return _cells(arrays[key])

    groups = cells(keys.groups) if keys.groups else None
    if groups and _role(keys.groups) == "track":  # track numbers restart in each class
        groups = [f"{split}/{x!s:0>5}/{y:0>5}" for x, y in zip(labels, groups, strict=True)]
    groups = groups and [group_name(_role(keys.groups), x) for x in groups]
    spare = [key for key in arrays if key not in keys and arrays[key].size == len(images)]
    angles = {angle: key for key in spare if (angle := angle_of(_role(key)))}
    views = [
        dict(zip(angles, x, strict=True)) for x in zip(*map(cells, angles.values()), strict=True)
    ]
    whole = Source(name, split, images, labels, groups, None, targets, views)
    sources, notes = [whole] * bool(labels), []
    if (keys.splits or keys.selections) and config.split_column != NONE:
        heading = keys.splits or keys.selections[0]
        selections = {key: arrays[key] for key in keys.selections}
        stated = cells(heading) if keys.splits else selected_splits(selections, len(images), name)
        splits, notes = stated_splits(stated, heading, name, bool(config.split_column))
        sources = []
        for part in filter(None, dict.fromkeys(splits)):
            rows = [row for row, own in enumerate(splits) if own == part]
            own_groups = groups and [groups[row] for row in rows]
            own = Source(name, part, images[rows], [labels[x] for x in rows], own_groups)
            own = replace(own, views=[views[row] for row in rows if views], indices=rows)
            sources.append(own if targets is None else replace(own, targets=targets[rows]))
        if None in splits:
            notes.append(f"Left out {splits.count(None):,} images of {name} that are in no split.")
    if unused := [key for key in arrays if key not in (*keys, *keys.selections, *angles.values())]:
        notes.append(f"These arrays of {name} are not used: {first_few(unused)}.")
    task = "" if targets is None else task
    return Listing(sources, columns, tuple(notes), task=task, target_names=headings, marks=marks)


def _keys(name: str, arrays: dict[str, Any], split: str, config: Request, groups_by: str) -> _Keys:
    """Each array's role. `groups_by` is the array that gave the training split its groups."""
    holds = f"{name} holds {first_few(arrays, 12)}."
    selections = tuple(selections_among(arrays, split))
    arrays = {key: x for key, x in arrays.items() if key not in selections}
    images = _inputs(arrays, config.path_column, holds)
    count = len(arrays[images])
    spare = [key for key in arrays if key != images and (arrays[key].ndim <= 2 or is_labels(key))]

    def candidates(setting: str, is_usual: Callable[[str], object]) -> list[str]:
        if (given := getattr(config, setting)) in ("", NONE):
            return [key for key in spare if is_usual(key)]
        if found := [x for x in spare if key_of(given) in (key_of(x), _role(x), _role(x) + "s")]:
            return found
        raise MissingColumn(f"data.{setting} is {given!r}, but {holds}")

    named = candidates("group_column", lambda key: is_group_heading(_role(key)))
    splits = ""
    if key_of(config.split_column) not in map(key_of, selections):
        splits, *_ = *candidates("split_column", lambda key: _role(key) in HEADINGS["split"]), ""
    if selections and not config.split_column:
        _check_selections(selections, splits, holds)
    spare = [key for key in spare if key != splits]
    fitting = [x for x in spare if x not in named and count in arrays[x].shape]
    labels = [""] if config.task == RECONSTRUCTION else candidates("label_column", is_labels)
    labels = [key for key in labels if _parent(key) == _parent(images)] or labels or fitting
    if len(labels) != 1:
        readings = {x: {"label_column": _role(x) if split_of(x) else x} for x in labels}
        readings = readings or {"learning without labels": {"task": RECONSTRUCTION}}
        ask = "Which are the labels?" if labels else "Any labels must be an array, such as y."
        raise Unclear(f"{holds} {ask}", readings)
    ids = [x for x in fitting if _role(x).endswith("id") or is_owner_heading(_role(x))]
    ids = [x for x in ids if arrays[x].size == count]
    named, ids = ([x for x in keys if x != labels[0]] for keys in (named, ids))
    others = named if config.group_column else named + ids
    groups = next((key for key in others if _role(key) == groups_by), None)
    if groups is None and others != named[:1]:  # a lone named array needs no choosing
        groups = _grouping(arrays, others, labels[0])
    groups = groups or next(iter(named), "")
    return _Keys(images, labels[0], groups, splits, () if splits else selections)


def _check_selections(selections: Sequence[str], splits: str, holds: str) -> None:
    """Asks if they may mark the usable examples, or if the array `splits` states splits too."""
    first = selections[0]
    if all(re.search("(?i)valid(?!ation)", key) for key in selections):
        raise Unclear(
            f"{holds} Does {first} mark a validation split, or the usable examples?",
            {"a split": {"split_column": first}, "no stated splits": {"split_column": NONE}},
        )
    if splits:
        readings = {key: {"split_column": key} for key in (splits, first)}
        raise Unclear(f"{holds} Which states the splits?", readings)


def _inputs(arrays: dict[str, Any], given: str, holds: str) -> str:
    """The array of inputs. `given` is `data.path_column`, and `holds` begins a message."""
    if not (keys := [key for key in arrays if not is_labels(key) and arrays[key].ndim > 1]):
        raise CapsjaxError(
            f"{holds} Name the arrays 'images' and 'labels', or 'x_train' and so on."
        )
    if given and not (keys := [x for x in keys if key_of(given) in (key_of(x), _in_any_split(x))]):
        raise MissingColumn(f"data.path_column is {given!r}, but {holds}")
    keys = [*filter(is_inputs, keys)] or keys  # masks may be as large, so a usual name comes first
    best = max(keys, key=lambda key: arrays[key].size)
    alike = [key for key in keys if arrays[key].shape == arrays[best].shape]
    if any(key != best and not MASK_WORD.search(key.lower()) for key in alike):
        names = {key: _in_any_split(key) if split_of(key) else key for key in alike}
        readings = {f"{key} alone": {"path_column": names[key]} for key in alike}
        raise Unclear(f"{holds} Which are the inputs? To use several, join them.", readings)
    return best


def _in_any_split(key: str) -> str:
    """x1 for x1_train and for x1_test."""
    return _role(key) + re.sub(r"\D", "", key)


def _grouping(arrays: dict[str, Any], keys: list[str], labels: str) -> str | None:
    """Chooses among arrays of groups as among a table's columns."""
    count = max((arrays[key].size for key in keys), default=0)
    keys = [key for key in keys if arrays[key].size == count]
    are_classes = bool(labels) and arrays[labels].size == count
    classes = _cells(arrays[labels]) if are_classes and arrays[labels].dtype.kind != "f" else None
    best = group_column({_role(x): _cells(arrays[x]) for x in keys}, classes or [None] * count)
    return next((key for key in keys if _role(key) == best), None)


def _cells(array: Any) -> list[str]:
    return [x.decode() if isinstance(x, bytes) else str(x) for x in np.ravel(array).tolist()]


def _parent(key: str) -> str:
    return key.rpartition("/")[0]


def _role(key: str) -> str:
    """An array's name without its split, in the singular."""
    return "".join(split_and_rest(key.rpartition("/")[2])[1]).removesuffix("s")


def _arrays(path: Path) -> dict[str, Any]:
    """A file's arrays by key. Those of .npy and HDF5 files stay on disk."""
    try:
        if path.suffix.lower() == ".npy":
            return {"": np.load(path, mmap_mode="r")}
        if path.suffix.lower() == ".npz":
            with np.load(path) as archive:
                return dict(archive)
        import h5py
        import scipy.io

        if not h5py.is_hdf5(path):
            return _outside_structs(
                {x: y for x, y in scipy.io.loadmat(path).items() if x[0] != "_"}
            )
        file, keys = h5py.File(path), []
        file.visit(keys.append)
        arrays = {key: x for key in keys if isinstance(x := file[key], h5py.Dataset)}
        return {x: y[()].T for x, y in arrays.items()} if path.suffix.lower() == ".mat" else arrays
    except Exception as error:  # each format has its own kinds
        is_pickle = "allow_pickle" in str(error) or "Python objects" in str(error)
        reason = "it may hold pickled objects, which could run code" if is_pickle else error
        raise CapsjaxError(f"Cannot read {path}: {reason}. Save plain arrays again.") from None


def _outside_structs(arrays: dict[str, Any]) -> dict[str, np.ndarray]:
    """MATLAB's arrays. If none of them is a matrix, its structs' fields take their place."""
    if all(min(x.shape) < 2 for x in arrays.values()):
        for key in [key for key, x in arrays.items() if x.dtype.names and x.size == 1]:
            struct = arrays.pop(key)
            arrays |= {f"{key}/{name}": struct[name].item() for name in struct.dtype.names}
    return {key: _plain(x) for key, x in arrays.items()}


def _plain(array: np.ndarray) -> np.ndarray:
    """MATLAB keeps names in a cell array, or pads them with spaces to one length."""
    cells = array.flat if array.dtype == object else [None]
    if all(isinstance(x, np.ndarray) and x.size < 2 and x.dtype.kind in "Uiuf" for x in cells):
        array = np.reshape([x.item() if x.size else "" for x in array.flat], array.shape)
    return np.char.rstrip(array) if array.dtype.kind == "U" else array
