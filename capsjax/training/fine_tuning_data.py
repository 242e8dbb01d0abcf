"""The data of a fine-tuned run, read so that the earlier run's weights still fit it."""

import itertools
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from capsjax.config.schema import COLUMN_KEYS, NONE, DataConfig
from capsjax.data import Dataset, PictureFormat, Preprocessing, Split
from capsjax.data.dataset import SourceSplits, sample_rows
from capsjax.data.groups import PER_SPLIT, numbered
from capsjax.data.images.finding import absolute
from capsjax.data.images.formats import FormatRequest
from capsjax.data.loading import dataset_of, read_splits, resizing_of
from capsjax.data.questions import Unclear
from capsjax.data.readers.cells import key_of
from capsjax.data.seen import Seen
from capsjax.data.segmentation.formats import CaseFormat
from capsjax.data.source import Request
from capsjax.errors import CapsjaxError, first_few
from capsjax.runs.examples import examples_of
from capsjax.runs.record import Record
from capsjax.runs.rereading import is_stored_path

logger = logging.getLogger(__name__)


def dataset_after(folder: Path, config: Request, arrays: Any) -> tuple[Dataset, Seen, Seen]:
    """The data to fine-tune that run on, and the images that it was trained and validated on."""
    parent = Record.read(folder)
    known, old = examples_of(folder, parent, config.source, arrays), parent.preprocessing
    source = read_splits(config, arrays, resizing_of(config))
    _check_columns(folder, parent.config.data, config, arrays, source)
    trained, validated = known.trained, known.validated
    theirs, ours = ([*itertools.chain(*x.layout)] for x in (parent, source))
    shared = {*map(key_of, theirs)} & {*map(key_of, ours)}
    are_same = sorted(map(key_of, theirs)) == sorted(map(key_of, ours))
    is_bare = not ours and source.picture_format.shape == (1, len(parent.layout), 1)
    if is_bare or (are_same and [*map(list, parent.layout)] != [*map(list, source.layout)]):
        config = replace(config, layout=parent.layout)
        source = read_splits(config, arrays, resizing_of(config))
    elif len(parent.layout) == len(source.layout) == len(theirs) == len(ours) and any(
        key_of(x) != key_of(y) and key_of(x) in shared for x, y in zip(theirs, ours, strict=True)
    ):
        lost, new = ([x for x in own if key_of(x) not in shared] for own in (theirs, ours))
        raise CapsjaxError(
            f"{folder} has the columns {first_few(lost)} where this data has {first_few(new)}, "
            "and the others are in another order. Give them the run's headings, or its order."
        )
    elif theirs != ours and len(shared) > len(theirs) / 2:  # these columns identify a row
        for seen_as, also in _views(folder, parent, config, arrays, source, shared):
            trained, validated = (_with_rows(x, seen_as, also) for x in (trained, validated))
    to, train = source.picture_format, source.splits["train"]
    modalities = [getattr(x, "modalities", ()) for x in (old.picture_format, to)]
    if len(modalities[0]) == len(modalities[1]) and modalities[0] != modalities[1]:
        logger.info("The weights for %s now read %s, in that order.", *map(", ".join, modalities))
    are_pixels = not any(x.is_raw or isinstance(x, CaseFormat) for x in (to, old.picture_format))
    if are_pixels and to.shape != old.picture_format.shape:
        if not train.paths:  # only their pixels identify these
            before = replace(old.picture_format.unchecked, axes=to.axes)
            train = read_splits(config, arrays, before).splits["train"]
        wanted = _kept_format(source, old, config, trained.has_images(train).mean())
        if wanted != to:
            logger.info("As in %s, the images become %dx%dx%d.", folder, *wanted.shape)
            source = read_splits(config, arrays, wanted)
    return dataset_of(source, config, arrays, trained, validated=validated), trained, validated


def _check_columns(
    folder: Path, stated: DataConfig, config: Request, arrays: Any, source: SourceSplits
) -> None:
    """Asks about each column that the earlier run named, if leaving it out changes this data."""

    def matters(key: str, column: str) -> bool:
        try:
            other = read_splits(replace(config, **{key: column}), arrays, source.picture_format)
        except CapsjaxError:  # this data has no such column
            return False
        return _content(other) != _content(source)

    unset = {key: getattr(stated, key) for key in COLUMN_KEYS if not getattr(config, key)}
    named = {key: x for key, x in unset.items() if x not in ("", NONE, PER_SPLIT)}
    if lost := {key: x for key, x in named.items() if matters(key, x)}:
        raise Unclear(
            f"This data reads differently without the {' and '.join(f'data.{x}' for x in lost)} "
            f"of {folder}. Name the columns that you mean.",
            {"the same columns": lost},
        )


def _content(source: SourceSplits) -> object:
    def of(split: Split) -> list[bytes]:
        groups = range(len(split)) if split.groups is None else split.groups.tolist()
        return [x.tobytes() for x in (split.hashes, split.labels, numbered(groups))]

    return source.class_names, {name: of(split) for name, split in source.splits.items()}


def _views(
    folder: Path, parent: Record, config: Request, arrays: Any, source: SourceSplits, keys: set[str]
) -> list[tuple[SourceSplits, SourceSplits]]:
    """Pairs of views of one table, which lead from the earlier run's rows to those of `source`."""
    old = parent.preprocessing.picture_format.unchecked
    kept = (tuple(x for x in channel if key_of(x) in keys) for channel in parent.layout)
    layout = tuple(filter(None, kept))

    def narrowed(config: Request, table: SourceSplits, to: FormatRequest) -> SourceSplits:
        listed = (x.replace(",", "*") for x in itertools.chain(*table.layout) if key_of(x) in keys)
        columns = {"path_column": ",".join(listed), "label_column": table.label_column}
        if not config.source:  # data frames
            return read_splits(replace(config, layout=layout), arrays, to)
        return read_splits(replace(config, **columns, layout=layout), None, to)

    if not (lost := [x for x in itertools.chain(*parent.layout) if key_of(x) not in keys]):
        return [(narrowed(config, source, old), source)]
    former = parent.request(parent.config.data)
    if not is_stored_path(former.source):
        return []
    if absolute(config.source) == Path(former.source):
        raise CapsjaxError(
            f"{former.source} has lost the inputs {first_few(map(repr, lost))}, so the rows that "
            f"{folder} trained on cannot be recognised. Restore it, and rename the new table."
        )
    try:
        whole = read_splits(former, None, old)
        theirs = narrowed(former, whole, resizing_of(former))
        ours = narrowed(config, source, theirs.picture_format.unchecked)
    except CapsjaxError:  # its table is not at hand
        return []
    return [(whole, theirs), (ours, source)]


def _with_rows(seen: Seen, seen_as: SourceSplits, also: SourceSplits) -> Seen:
    """Adds the seen rows' hashes in another view of the same table."""
    found = [also.splits[x].hashes[seen.has_images(y)] for x, y in seen_as.splits.items()]
    return seen | Seen(np.concatenate(found))


def _kept_format(
    source: SourceSplits, old: Preprocessing, config: Request, share: float
) -> PictureFormat:
    """A few odd images in a grown dataset must not change the network. `share` of it is old."""
    to, (height, width, channels) = source.picture_format, old.picture_format.shape
    if share > 0.1 and not config.image_size and config.crop_size == old.crop_size:
        to = replace(to, height=height, width=width)
    images = source.splits["train"].images
    are_grey = (np.ptp(images[sample_rows(len(images), 256)], axis=-1) == 0).all((1, 2))
    # Three channels' statistics make grey images colour, so such weights take both.
    if (share > 0.5 or are_grey.mean() > 0.9) and len(old.mean) <= channels:
        to = replace(to, channels=channels)
    return to
