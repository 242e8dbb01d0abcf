"""Labelled data that a trained run has not seen."""

import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from capsjax.config.schema import (
    CLASS_TASKS,
    CLASSIFICATION,
    MULTILABEL,
    NONE,
    REGRESSION,
    DataConfig,
)
from capsjax.data.assembling import check_copies, in_memory_if_small, log_counts
from capsjax.data.classes import match_classes, names_in, ordered
from capsjax.data.dataset import Layout, Split
from capsjax.data.images.finding import absolute, exists, missing
from capsjax.data.images.formats import PictureFormat
from capsjax.data.loading import listing_of, stored
from capsjax.data.named import names as named
from capsjax.data.questions import MissingColumn, asking, every_reading
from capsjax.data.readers.array_files import ARRAY_ENDINGS
from capsjax.data.readers.cells import key_of
from capsjax.data.readers.sheets import HEADINGS
from capsjax.data.source import Listing, Request
from capsjax.errors import CapsjaxError, first_few

logger = logging.getLogger(__name__)


def load_labelled(
    path: str | Path,
    picture_format: PictureFormat,
    class_names: Sequence[str],
    config: DataConfig | None = None,
    *,
    splits: Sequence[str] = ("test", "validation", "train"),
    task: str = CLASSIFICATION,
    column: str = "",
    layout: Layout = (),
    stated: Mapping[str, Any] | None = None,
) -> Split:
    """Loads a labelled folder, table or array file in a trained run's image format and classes.

    If the source has several splits, this returns the first of `splits` that it has. The keys of
    `config` apply where they fit, and so do `column` and `layout`, the headings of the run's labels
    and values. If the data is still ambiguous, the reading with the run's classes wins.
    The `stated` keys always apply. Groups are read only if `group_column` is among them.
    """
    if not exists(path := absolute(path)):
        raise missing(path, "The labelled data")
    aliases, stated = named.aliases(class_names), dict(stated or {})
    groups_by = stated.pop("group_column", NONE)

    def read(config: Request) -> Listing:
        listing = listing_of(config := replace(config, **stated))
        has = {source.split for source in listing.sources if source.rows}
        if has == {"train", "validation"} and "test" not in splits:
            has = {"train"}  # as in training, its validation split is its test split
        if (split := next((name for name in splits if name in has), None)) is None:
            raise CapsjaxError(f"{path} has no {' or '.join(splits)} split.")
        sources = [source for source in listing.sources if source.split == split]
        notes = listing.notes + (f"Using the {split} split of {path}.",) * (len(has) > 1)
        if task not in CLASS_TASKS:
            is_sole = bool(config.label_column) or not listing.other_numbers
            if not _are_same_targets(listing.class_names, class_names, is_sole):
                raise CapsjaxError(
                    f"The run has the targets {first_few(class_names)}, and {path} has "
                    f"{first_few([*listing.class_names, *listing.other_numbers])}."
                )
            return listing._replace(sources=sources, notes=notes)
        if task == MULTILABEL:
            _check_every_class(listing, class_names, path)
        elif len(class_names) == 2 or all(map(str.isdigit, class_names)):
            _check_same_column(listing.label_column, column, path)  # any question has yes and no
        used = ordered(label for source in sources for label in source.labels)
        if listing.marks == len(class_names):  # a column is its class even where it holds no 1
            used = tuple(map(str, range(listing.marks)))
        matched = match_classes([aliases.get(name, name) for name in used], class_names)
        ours = {name: class_names[at] for name, at in zip(used, matched, strict=True)}

        def renamed(label: Any) -> Any:  # a class stays a string, as groups are found within each
            return label and (ours[label] if isinstance(label, str) else (*map(ours.get, label),))

        sources = [replace(x, labels=[*map(renamed, x.labels)]) for x in sources]
        return listing._replace(sources=sources, class_names=tuple(class_names), notes=notes)

    config = replace(Request.of(config or DataConfig(), task), group_column=groups_by)
    config = replace(config, source=str(path), layout=tuple(map(tuple, layout)), **stated)
    if not column and task in (REGRESSION, MULTILABEL):  # its columns may have the run's names
        column = ",".join(class_names)
    # A number is no heading, but a column's place in a table that has none.
    column = config.label_column or ("" if column.split(",")[0].isdigit() else column)
    if "," in column and path.suffix.lower() in ARRAY_ENDINGS:  # its labels are one array
        column, config = "", replace(config, label_column="")
    listing = _one_reading(read, config, column)
    source = stored(listing._replace(is_later=True), picture_format, config)
    for warning in source.warnings:
        logger.warning("%s", warning)
    (split,) = source.splits.values()
    if task in CLASS_TASKS:
        check_copies(split, path)
    log_counts(path, {"labelled": split}, source)
    return in_memory_if_small({"labelled": split})["labelled"]


def _check_every_class(listing: Listing, class_names: Sequence[str], path: Path) -> None:
    """Refuses columns of marks that lack a class, which would count as absent from every image."""
    labels = {label for source in listing.sources for label in source.labels} - {None}
    are_rows = not listing.label_column and any(len(names_in(label)) != 1 for label in labels)
    headings = {*map(key_of, listing.class_names if are_rows else listing.label_column.split(","))}
    if headings < {*map(key_of, class_names)}:
        lacking = [name for name in class_names if key_of(name) not in headings]
        raise CapsjaxError(f"{path} has no column for the run's class {lacking[0]!r}. Add it.")


def _check_same_column(found: str, column: str, path: Path) -> None:
    are_headings = all(x not in ("", NONE) and "," not in x for x in (found, column))
    is_label = key_of(found) in HEADINGS["label"]  # any other may be a trait, such as sex
    if are_headings and not _are_same_targets([found], [column], is_sole=is_label):
        raise CapsjaxError(
            f"The run's labels came from the column {column!r}, and {path} has {found!r}. If they "
            "mean the same, give it that heading."
        )


def _are_same_targets(names: Sequence[str], others: Sequence[str], is_sole: bool) -> bool:
    """Whether the target names match. A heading such as "target" matches any, if `is_sole`."""
    nameless = {"value", *HEADINGS["label"]}
    pairs = [
        {key_of(x) for x in pair if not x.isdigit()} for pair in zip(names, others, strict=False)
    ]
    fit = (len(x) < 2 or len(x - nameless) < 1 + is_sole for x in pairs)
    return len(names) == len(others) and all(fit)


def _one_reading(read: Callable[[Request], Listing], config: Request, column: str) -> Listing:
    """Reads the data with the run's data keys, dropping those that fit only the run's own data."""
    preferred = replace(config, label_column=column)
    texts = [replace(preferred, image_dir="", encoding=x) for x in ("", config.encoding)]
    layouts = [replace(x, pattern="", split_column="") for x in texts]
    bare = [replace(x, path_column="") for x in layouts]
    own, others = [*texts, preferred, *layouts, *bare], [replace(x, label_column="") for x in bare]
    by_folders = replace(layouts[0], label_column=config.label_column, pattern="{class}/**")
    has_column = bool(column)
    for candidate in dict.fromkeys([*own, *others, by_folders]):
        # Never substitute another label column while the run's own is present.
        if candidate not in own and has_column:
            break
        # A run whose classes were folders may be given a table that has them in a column.
        rivals = [replace(candidate, label_column="")] * (candidate.label_column == NONE)
        readings = (x for keys in (candidate, *rivals) for *_, x in every_reading(read, keys))
        found = list(itertools.islice(readings, 50))
        fitting = [x for x in found if isinstance(x, Listing)]
        if fitting and all(_content(x) == _content(fitting[0]) for x in fitting):
            return fitting[0]
        if fitting and rivals:
            raise CapsjaxError(
                f"A column of {config.source} and its images' folders give different classes. "
                "Make them agree, or remove that column."
            )
        has_column &= not (candidate in bare and MissingColumn in map(type, found))
    return asking(read, replace(preferred if has_column else config, image_dir="", split_column=""))


def _content(listing: Listing) -> object:
    return listing.layout, [
        (x.labels, x.are_files and x.inputs, x.targets is None or x.targets.tobytes())
        for x in listing.sources
    ]
