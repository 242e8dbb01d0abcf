"""From a config's source to a dataset."""

import functools
import logging
from dataclasses import replace
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from capsjax.config.schema import (
    CLASS_TASKS,
    CLASSIFICATION,
    NONE,
    RECONSTRUCTION,
    SEGMENTATION,
    DataConfig,
)
from capsjax.config.validation import validate
from capsjax.data.assembling import Drawn, assemble
from capsjax.data.classes import check_classes, positions, with_meanings
from capsjax.data.dataset import GROUP_HASH, Dataset, SourceSplits
from capsjax.data.groups import LEAST_GROUPS, PER_SPLIT, divides
from capsjax.data.images.finding import absolute, exists
from capsjax.data.images.formats import FormatRequest, PictureFormat, Resizing, check_crop
from capsjax.data.labels import as_rows
from capsjax.data.lazy import as_lazy, is_lazy
from capsjax.data.named import names as named
from capsjax.data.questions import asking
from capsjax.data.readers.arrays import Pairs, read_arrays
from capsjax.data.readers.axes import find_axes
from capsjax.data.readers.paths import read_path, table_keys
from capsjax.data.seen import Seen
from capsjax.data.segmentation.cases import read_cases
from capsjax.data.segmentation.formats import CaseFormat
from capsjax.data.source import Listing, Request
from capsjax.data.storing import store
from capsjax.data.targets import task_of, with_targets
from capsjax.errors import CapsjaxError

logger = logging.getLogger(__name__)


def load_dataset(
    config: DataConfig | ConfigDict, arrays: Any = None, *, task: str = "", seen: Seen | None = None
) -> Dataset:
    """Loads `config.source`, which is a dataset's name or a path, or else `arrays`.

    Args:
        config: The source, the image size and the share of validation data.
        arrays: `(images, labels)`, or an object with a length whose items are `(input, target)`, or
            a dict of either under "train", "validation" and "test".
        task: As `train.task`. By default it is inferred from the targets.
        seen: The images that the starting weights were trained on. None of them is held out.
    """
    if not isinstance(config, DataConfig):
        config = validate({"data": config}).data
    config = Request.of(config, task)
    return dataset_of(read_splits(config, arrays, resizing_of(config)), config, arrays, seen)


def resizing_of(config: DataConfig) -> Resizing:
    wanted = Resizing(config.stored_sides, config.interpolation, config.resize, config.values)
    if wanted.size:
        check_crop(config.crop_size, *wanted.size)
    return wanted


def dataset_of(
    source: SourceSplits,
    config: DataConfig,
    arrays: Any,
    seen: Seen | None,
    *,
    as_stated: bool = False,
    drawn: Drawn | None = None,
    validated: Seen | None = None,
) -> Dataset:
    """Builds a run's dataset. `as_stated` keeps images shared by splits, as named datasets do."""
    has_ids = not (as_stated or config.group_column == PER_SPLIT)

    def identified(source: SourceSplits) -> SourceSplits:
        return source if has_ids else _with_ids(source, [])

    read = functools.cache(lambda to: identified(read_splits(config, arrays, to)).splits)
    source = identified(source)

    def among(seen: Seen, part: str) -> np.ndarray:
        split = source.splits[part]
        return seen.among_any_size(split, source.picture_format, lambda to: read(to)[part])

    known = {part: among(seen, part) for part in source.splits} if seen else {}
    held = [np.empty(0, np.uint64)]
    if validated:  # a stated test split may share the validation split's groups, as it did before
        held += [x.hashes[validated.has_images(x)] for x in source.splits.values()]
        held.append(source.splits["train"].hashes[among(validated, "train")])
    return assemble(
        _with_ids(source, _ids_of_groups(source)),
        config,
        "the arrays" if arrays is not None else config.source,
        is_arrays=arrays is not None,
        as_stated=as_stated or is_named(config, arrays),
        known=known,
        drawn=drawn,
        validated=np.concatenate(held),
    )


def _ids_of_groups(source: SourceSplits) -> list[int]:
    """The kinds of ID that training keeps whole. A few IDs are rather kinds of image, or sites."""
    if GROUP_HASH not in (train := source.splits["train"]).attributes:
        return []
    every = np.concatenate([split.attributes[GROUP_HASH] for split in source.splits.values()])
    groups = range(len(train)) if train.groups is None else train.groups.tolist()
    return [
        kind
        for kind, ids in enumerate(train.attributes[GROUP_HASH].T)
        if np.count_nonzero(np.unique(every[:, kind])) > LEAST_GROUPS
        and not divides(groups, [x or None for x in ids.tolist()])
    ]


def _with_ids(source: SourceSplits, kinds: list[int]) -> SourceSplits:
    """Keeps those kinds of ID. Other groups stay whole, but are not recognised in other data."""
    splits = {name: replace(x, attributes={**x.attributes}) for name, x in source.splits.items()}
    for split in splits.values():
        if (ids := split.attributes.pop(GROUP_HASH, None)) is not None and kinds:
            split.attributes[GROUP_HASH] = ids[:, kinds]
    return replace(source, splits=splits)


def is_named(config: DataConfig, arrays: Any) -> bool:
    return arrays is None and (config.source in named.NAMES or not exists(absolute(config.source)))


def read_splits(config: DataConfig, arrays: Any, wanted: FormatRequest) -> SourceSplits:
    """The splits that the data provides, before any validation split or fold is drawn."""
    config = Request.of(config)
    if config.group_column == PER_SPLIT:  # the groups are found as usual
        config = replace(config, group_column="")
    if config.task == SEGMENTATION:
        return read_cases(config, arrays, wanted if isinstance(wanted, CaseFormat) else None)
    for key in (key for key in ("ignore_label", "mask_threshold") if getattr(config, key)):
        raise CapsjaxError(f"data.{key} is for masks: unset it, or start from --config=segment.")
    if arrays is None and not config.source:
        raise CapsjaxError(f"Set data.source to a path, or to one of {', '.join(named.NAMES)}.")
    idle = table_keys(config) + [key for key in ("pattern", "split_column") if getattr(config, key)]
    if arrays is not None and config.path_column == "*":  # it accepts all of a data frame's columns
        idle.remove("path_column")
    if config.source in named.NAMES and arrays is None:
        idle += [x for x in ("axes", "label_separator", "unknown_labels") if getattr(config, x)]
    if idle and (arrays is not None or config.source in named.NAMES):
        raise CapsjaxError(f"data.{idle[0]} would do nothing for this source: unset it.")
    if is_named(config, arrays):
        source = _for_task(named.load(config.source, config.raw_dir, wanted), config)
    else:
        listing = asking(lambda config: _training_listing(config, arrays, wanted), config)
        wanted = wanted._replace(axes=listing.axes) if isinstance(wanted, Resizing) else wanted
        source = stored(listing, wanted, config)
    for warning in source.warnings:
        logger.warning("%s", warning)
    return source


def _for_task(source: SourceSplits, request: Request) -> SourceSplits:
    """Adapts a named dataset to the task: reconstruction drops its labels."""
    if request.task == RECONSTRUCTION:
        empty = {x: np.zeros((len(y), 0), np.float32) for x, y in source.splits.items()}
        splits = {x: replace(y, labels=empty[x]) for x, y in source.splits.items()}
        return replace(source, splits=splits, class_names=(), task=RECONSTRUCTION)
    if request.task not in ("", *CLASS_TASKS):
        raise CapsjaxError(
            f"{request.source} has classes, and this task needs other targets. Unset train.task, "
            "or pass the images and your targets as arrays."
        )
    return source


def listing_of(config: Request, arrays: Any = None) -> Listing:
    """Lists the data's examples and labels, without decoding any image."""
    if arrays is None:
        listing = read_path(absolute(config.source), config)
    else:
        listing = read_arrays(arrays, config)
    sources = [
        replace(
            source,
            split="train" if config.split_column == NONE else source.split,
            groups=None if config.group_column == NONE else source.groups,
        )
        for source in listing.sources
    ]
    if config.unknown_labels == "drop" and any(isinstance(x.inputs, Pairs) for x in sources):
        raise CapsjaxError("Your source is not read whole, so leave those examples out of it.")
    listing = listing._replace(sources=sources)
    if (task := task_of(listing, config)) in CLASS_TASKS:
        return with_meanings(listing._replace(task=CLASSIFICATION), config)
    if arrays is None and not config.task:  # reread it as a resumed run will, with the task known
        return listing_of(replace(config, task=task))
    return with_targets(listing, task, config)


def _training_listing(config: Request, arrays: Any, wanted: FormatRequest) -> Listing:
    listing = listing_of(config, arrays)
    if listing.task in CLASS_TASKS:
        _check_labels(listing, config, "the arrays" if arrays is not None else config.source)
    elif not any(source.rows for source in listing.sources if source.split == "train"):
        raise CapsjaxError(f"There are no training images in {listing.sources[0].name}.")
    if isinstance(wanted, PictureFormat):
        return listing
    return listing._replace(
        axes=find_axes(next(x for x in listing.sources if x.split == "train"), config)
    )


def _check_labels(listing: Listing, config: Request, name: str) -> None:
    labels: dict[str, list[Any]] = {}
    for source in listing.sources:
        labels.setdefault(source.split, []).extend(source.labels)
    # a lazy source's sample may miss a class
    if any(isinstance(x.inputs, Pairs) for x in listing.sources):
        labels["train"] += listing.class_names
    found = {split: positions(own, listing.class_names) for split, own in labels.items()}
    check_classes(listing.class_names, found, name)
    if config.task == CLASSIFICATION and found["train"].ndim == 2:
        raise CapsjaxError(
            "The data has several labels an image, so its task must be a capsjax.tasks.MultiLabel."
        )
    if config.label_separator not in ("", NONE) and found["train"].ndim == 1:
        raise CapsjaxError(
            "No image of the training split has several labels. Set data.label_separator to the "
            "text between a cell's labels, or unset it."
        )


def stored(listing: Listing, wanted: FormatRequest, config: DataConfig) -> SourceSplits:
    for note in listing.notes:
        logger.info("%s", note)
    source = store(listing, wanted, config)
    source.left_out, source.task = source.left_out + listing.left_out, listing.task
    source.label_column, source.layout = listing.label_column, listing.layout
    if source.has_classes and any(split.labels.ndim == 2 for split in source.splits.values()):
        for part, split in source.splits.items():  # a small split may have only single labels
            source.splits[part] = replace(
                split, labels=as_rows(split.labels, len(source.class_names))
            )
    for each in listing.sources:
        if not listing.files and is_lazy(each):
            source.splits[each.split] = as_lazy(each, source, config)
    return source
