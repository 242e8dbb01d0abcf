"""The labelled images that a run is scored on: its own splits, or others that it has not seen."""

import functools
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from capsjax.config.schema import NONE, SEGMENTATION
from capsjax.data import Dataset, PictureFormat, Split, load_labelled
from capsjax.data.dataset import GROUP_HASH
from capsjax.data.groups import PER_SPLIT
from capsjax.data.images.finding import absolute
from capsjax.data.named.names import NAMES
from capsjax.data.segmentation.cases import load_labelled_cases
from capsjax.data.segmentation.formats import CaseFormat
from capsjax.errors import CapsjaxError
from capsjax.paths import is_path
from capsjax.runs.examples import Examples, examples_of, inherited_by, run_dataset
from capsjax.runs.record import RECORD, Record
from capsjax.runs.rereading import check_stored_source
from capsjax.tasks import BaseTask

logger = logging.getLogger(__name__)

_TRAINED = "count as trained on"


@dataclass(frozen=True)
class RunData:
    """`stated` holds the `data` keys that the user gave for reading new data."""

    folder: Path
    record: Record
    task: BaseTask
    stated: Mapping[str, Any]

    def dataset(self, source: Any = None) -> Dataset:
        """The data that the run was trained on. `source` says where it is now."""
        self._check_same_run()
        own, arrays = self.record.config.data, None
        # The run's own groups decided its splits.
        config = replace(own, **{**self.stated, "group_column": own.group_column})
        if config.raw_dir and not Path(config.raw_dir).exists():
            config = replace(config, raw_dir="")  # a prepared or downloaded copy may do
        if is_path(source):
            key = "raw_dir" if config.source in NAMES else "source"
            config = replace(config, **{key: os.fspath(source)})
            if config.image_dir and not Path(config.image_dir).exists():  # moved with its table
                config = replace(config, image_dir=str(Path(source).parent))
        elif source is not None:
            arrays = source
        elif not config.source:
            raise CapsjaxError(
                f"{self.folder} was trained on arrays. Name labelled data or, in Python, pass the "
                "arrays as `source`."
            )
        elif config.source not in NAMES:
            check_stored_source(self.folder, config.source, "--source")
        if (dataset := run_dataset(self.folder, self.record, config, arrays)) is None:
            raise CapsjaxError(
                f"{config.source or 'The data'} has changed since {self.folder} was trained, so "
                "its splits are not the run's. Name a labelled folder to score its new images."
            )
        return dataset

    def split_of(self, dataset: Dataset, name: str) -> Split:
        """A split with its labels loaded, less any trained-on images that format 1 held out."""
        split = getattr(dataset, name)
        split = replace(split, labels=split.labels[:])
        if name == "train" or self.record.first_format > 1:
            return split
        known = Examples.of(dataset, *inherited_by(self.folder, self.record))
        seen = known.inherited if self.record.config.data.source in NAMES else known.trained
        return _without(split, seen.among(split), f"the {name} split", _TRAINED)

    def other_images(self, path: Any, source: Any, *, is_fitting: bool) -> Split:
        """The images at `path` that the run has not trained on.

        Those that it was tested on go too if `is_fitting`, and otherwise its validation images do.
        Each takes the rest of its group with it.
        """
        if not is_path(path):
            raise CapsjaxError(
                "Name a split or a path. For arrays, compare predict(images) with your labels."
            )
        if source is not None:
            raise CapsjaxError("--source finds the run's own splits: give it or a path.")
        self._check_same_run()
        splits = ("validation", "train") if is_fitting else ("test", "validation", "train")
        read = functools.partial(self._grouped, path, splits)
        split = read(own := self.record.preprocessing.picture_format)
        self.record.preprocessing.check_scale(split.images)
        known = examples_of(self.folder, self.record)
        if (known.train | known.validation | known.test).has_images(split).mean() > 0.5:
            self._check_image_dir(path, splits)
        seen = known.trained | known.test if is_fitting else known.trained
        reason = f"{_TRAINED} or are in the test split" if is_fitting else _TRAINED
        split = _without_groups(split, seen.among_any_size(split, own, read), path, reason)
        if is_fitting:
            return split
        reason = "chose the checkpoint (to score them, name the split: validation)"
        split = _without_groups(split, known.validation.among(split), path, reason)
        is_earlier = known.earlier_validation.among(split)
        return _without_groups(split, is_earlier, path, "chose the starting weights")

    def _check_same_run(self) -> None:
        """Another run in the folder would list other images as trained on."""
        now = Record.read(self.folder) if (self.folder / RECORD).exists() else self.record
        if len({(x.fingerprint, x.starting_weights) for x in (now, self.record)}) > 1:
            raise CapsjaxError(f"{self.folder} holds another run by now. Load it again.")

    def _check_image_dir(self, path: Any, splits: tuple[str, ...]) -> None:
        """Another table's file names may only repeat those of the run's own images."""
        keys, to = self.record.config.data, self.record.preprocessing.picture_format
        if not keys.image_dir or "image_dir" in self.stated:
            return
        try:
            if not absolute(path).is_relative_to(keys.source):
                self._read(path, splits, to, image_dir="")
        except CapsjaxError:  # so only the run's folder has them
            raise CapsjaxError(
                f"{path} has the file names of the run's own images in {keys.image_dir}. Set "
                "data.image_dir to the folder that it means."
            ) from None

    def _grouped(self, path: Any, splits: tuple[str, ...], to: PictureFormat) -> Split:
        """The images with their groups, unless they lack the run's column of groups."""
        is_stated = "group_column" in self.stated
        column = self.stated.get("group_column", self.record.config.data.group_column)
        if column == PER_SPLIT or (self.record.first_format == 1 and not is_stated):
            column = NONE
        try:
            return self._read(path, splits, to, group_column=column)
        except CapsjaxError:
            if is_stated or column == NONE:
                raise
            return self._read(path, splits, to)

    def _read(self, path: Any, splits: tuple[str, ...], to: PictureFormat, **keys: str) -> Split:
        record, stated = self.record, {**self.stated, **keys}
        config, names = replace(record.config.data, **self.stated), record.class_names
        if record.task_name == SEGMENTATION:
            own = cast(CaseFormat, record.preprocessing.picture_format)
            return load_labelled_cases(path, own, names, config, splits=splits, stated=stated)
        split = load_labelled(
            path,
            to,
            names,
            config,
            splits=splits,
            task=record.task_name,
            column=record.targets.column,
            layout=record.layout,
            stated=stated,
        )
        return replace(split, labels=self.task.conform_labels(split.labels, len(names)))


def _without_groups(split: Split, seen: np.ndarray, name: object, reason: str) -> Split:
    if split.groups is not None:
        seen = seen | (np.isin(split.groups, split.groups[seen]) & (split.groups >= 0))
    if split.groups is not None or np.any(split.attributes.get(GROUP_HASH)):
        reason += ", or share a group with those (to score them, set data.group_column=none)"
    return _without(split, seen, name, reason)


def _without(split: Split, seen: np.ndarray, name: object, reason: str) -> Split:
    if seen.all():
        raise CapsjaxError(
            f"All {len(split):,} images of {name} are ones that {reason}. Give it new images."
        )
    if seen.any():
        logger.warning("Left out %d of the %d images, which %s.", seen.sum(), len(seen), reason)
    return split.take(np.flatnonzero(~seen)) if seen.any() else split
