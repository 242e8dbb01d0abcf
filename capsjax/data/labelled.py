"""Labelled data that a trained run has not seen."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from capsjax.config.schema import DataConfig
from capsjax.data.assembling import in_memory_if_small, log_counts, log_warnings
from capsjax.data.classes import match_classes, names_in
from capsjax.data.dataset import Split
from capsjax.data.images.finding import absolute, exists, missing
from capsjax.data.images.formats import PictureFormat
from capsjax.data.labels import Labels, class_counts
from capsjax.data.named import names as named
from capsjax.data.sources.csv_columns import MissingColumn
from capsjax.data.sources.kinds import find_source
from capsjax.data.sources.listings import Listing, from_listing
from capsjax.data.sources.npz import from_npz
from capsjax.errors import CapsjaxError

logger = logging.getLogger(__name__)


def load_labelled(
    path: str | Path,
    picture_format: PictureFormat,
    class_names: Sequence[str],
    config: DataConfig | None = None,
    *,
    splits: Sequence[str] = ("test", "validation", "train"),
) -> Split:
    """A labelled folder, CSV or .npz file, as a trained run reads pictures and numbers classes.

    Of a source with several splits this is the first of `splits` that it has.
    A table is read with the headings and the encoding that `config` names, where it has them.
    """
    path = absolute(path)
    if not exists(path):
        raise missing(path, "The labelled data")
    aliases = named.aliases(class_names)

    def match(names: Sequence[str]) -> Labels:
        return match_classes([aliases.get(name, name) for name in names], class_names)

    found = _find_labelled(path, picture_format, config or DataConfig())
    known = {}
    loaded = found if isinstance(found, Listing) else from_npz(found, picture_format)
    if (name := next((name for name in splits if name in loaded.splits), None)) is None:
        raise CapsjaxError(f"{path} has no {' or '.join(splits)} split.")
    if len(loaded.splits) > 1:
        logger.info("Using the %s split of %s.", name, path)
    if isinstance(loaded, Listing):
        used = sorted({x for entry in loaded.splits[name] for x in names_in(entry.label)})
        known = dict(zip(used, match(used), strict=True))  # before the long part
        only = replace(loaded, splits={name: loaded.splits[name]})
        loaded = from_listing(only, picture_format)
    log_warnings(loaded)
    if name not in loaded.splits:
        raise CapsjaxError(f"None of the pictures in {path} can be read.")
    split = loaded.splits[name]
    used = np.flatnonzero(class_counts(split.labels, len(loaded.class_names)))
    names = [loaded.class_names[label] for label in used]
    matched = np.array([known[x] for x in names], np.int32) if known else match(names)
    if split.labels.ndim == 1:
        labels = matched[np.searchsorted(used, split.labels)]
    else:
        labels = np.zeros((len(split), len(class_names)), np.int32)
        np.maximum.at(labels.T, matched, split.labels.T[used])
    split = replace(split, labels=labels)
    log_counts(path, {"labelled": split}, loaded)
    return in_memory_if_small({name: split})[name]


def _find_labelled(path: Path, to: PictureFormat, config: DataConfig) -> Listing | list[Path]:
    """With a run's own headings, where the table has them. Its pictures lie beside or below it."""
    own = replace(config, group_column="", image_dir="")
    if own.encoding and path.is_file() and _is_utf_8(path):
        own = replace(own, encoding="")
    try:
        return find_source(path, own, raw=to.is_raw)
    except MissingColumn as error:
        logger.warning("%s Looking for the usual headings.", error)
        return find_source(path, replace(own, path_column="", label_column=""), raw=to.is_raw)


def _is_utf_8(path: Path) -> bool:
    return "\ufffd" not in path.read_bytes().decode(errors="replace")
