"""Reads a run's data again, trying each reading until one gives the run's fingerprint."""

import itertools
import logging
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from capsjax.config.schema import NONE, DataConfig
from capsjax.data import Dataset, PictureFormat, Split
from capsjax.data.assembling import Drawn
from capsjax.data.dataset import SourceSplits
from capsjax.data.images.portable import OTHER_PILLOW, opened
from capsjax.data.loading import dataset_of, is_named, read_splits
from capsjax.data.questions import every_reading
from capsjax.data.seen import Seen
from capsjax.errors import CapsjaxError

logger = logging.getLogger(__name__)

_MOST_READINGS = 20


def is_stored_path(source: str) -> bool:
    """Whether a run's source may be read unasked. Given a name, TFDS would import and run code."""
    return Path(source).is_absolute()


def check_stored_source(folder: Path, source: str, flag: str) -> None:
    """Refuses a run's source that the user has to give again, with `flag`."""
    if not is_stored_path(source):
        raise CapsjaxError(
            f"{folder} names the TFDS dataset {source!r}. To prepare and read it, add "
            f"{shlex.quote(f'{flag}={source}')}."
        )
    if not Path(source).exists():
        raise CapsjaxError(f"The run's data is no longer at {source}. Say where it is with {flag}.")


def reread(
    config: DataConfig,
    arrays: Any,
    fingerprint: str,
    to: PictureFormat,
    seen: Seen | None = None,
    drawn: Drawn | None = None,
    validated: Seen | None = None,
) -> Dataset | None:
    """The dataset of a run, or None if the source no longer gives that fingerprint.

    With `drawn`, a run keeps its splits even if the data's groups are found differently now.
    """
    for _, source in _readings([config], arrays, to):
        if drawn or validated:
            with suppress(CapsjaxError):
                dataset = dataset_of(source, config, arrays, seen, drawn=drawn, validated=validated)
                if dataset.fingerprint == fingerprint:
                    return dataset
        dataset = dataset_of(source, config, arrays, seen)
        if dataset.fingerprint == fingerprint:
            return dataset
    return None


def reread_format_1(
    config: DataConfig, arrays: Any, fingerprint: str, to: PictureFormat
) -> Dataset | None:
    """`reread` for format 1, which found fewer groups, splits and files, and kept duplicates."""
    for former, source in _readings(_former_configs(config, arrays), arrays, to):
        for kept in _former_splits(source):
            with suppress(CapsjaxError):
                dataset = dataset_of(kept, former, arrays, None, as_stated=True)
                if dataset.fingerprint == fingerprint:
                    return dataset
    return None


def _readings(
    configs: list[DataConfig], arrays: Any, to: PictureFormat
) -> Iterator[tuple[DataConfig, SourceSplits]]:
    """Yields every reading of the data, since it may be ambiguous now and was not for the run."""
    results = []
    for form, config in itertools.product(_formats(to), configs):
        readings = every_reading(lambda x, form=form: read_splits(x, arrays, form), config)
        for *_, source in itertools.islice(readings, _MOST_READINGS):
            results.append(source if isinstance(source, CapsjaxError) else None)
            if not isinstance(source, CapsjaxError):
                yield config, source
    if results and all(results):
        raise results[0]


def _formats(to: PictureFormat) -> Iterator[PictureFormat]:
    yield to
    yield replace(to, interpolation=to.interpolation + OTHER_PILLOW)


def _former_configs(config: DataConfig, arrays: Any) -> list[DataConfig]:
    changes: list[dict[str, str]] = [{}]
    if arrays is None and not is_named(config, arrays):
        groups = [{"group_column": x} for x in (config.group_column, NONE, "group", "group id")]
        others = ({}, {"split_column": NONE}, {"pattern": "!.npy !.dcm"})
        changes = [one | other for other in others for one in groups]
    return [replace(config, **each) for each in changes]


def _former_splits(source: SourceSplits) -> Iterator[SourceSplits]:
    """Yields format 1's possible splits: never lazy, and at first without images of bad EXIF."""
    for name, split in source.splits.items():
        if split.is_lazy:
            source.splits[name] = Split(split.images, split.labels)
    yield source
    if source.splits["train"].paths:
        sound = {
            x: np.flatnonzero([*map(_is_plain, y.paths or ())]) for x, y in source.splits.items()
        }
        yield replace(source, splits={x: y.take(sound[x]) for x, y in source.splits.items()})


def _is_plain(path: str) -> bool:
    with suppress(Exception), opened(path) as image:  # Pillow raises many kinds
        image.getexif()
        return True
    return False
