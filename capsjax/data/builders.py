"""A TFDS builder for each official dataset, none of which needs TensorFlow.

Importing this module registers them as `capsjax_gtsrb`, `capsjax_mnist` and so on. They keep the
images at their original size, in the original order.
"""

import functools
import logging
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core.dataset_builder import ShardBasedBuilder
from tqdm.auto import tqdm

from capsjax.data import cache
from capsjax.data.dataset import SourceSplits
from capsjax.data.images.formats import PictureFormat
from capsjax.data.named import DATASETS, download, prepared
from capsjax.data.named.description import Examples, NamedDataset
from capsjax.data.named.local_copies import LocalCopy, unpack_all
from capsjax.errors import CapsjaxError

logger = logging.getLogger(__name__)


class NamedBuilder(ShardBasedBuilder, skip_registration=True):
    """Prepares `dataset` from a local copy of its files, or from a download.

    Built shard by shard, because TFDS's shuffler needs TensorFlow for a split over 1000 MiB.
    """

    VERSION = tfds.core.Version("1.0.0")
    dataset: ClassVar[NamedDataset]

    def __init__(self, *, copy: LocalCopy | None = None, **options: Any) -> None:
        self._copy = copy
        name = options.pop("config", None) or (f"{copy.place}_{copy.state}" if copy else "download")
        config = tfds.core.BuilderConfig(name=name) if isinstance(name, str) else name
        options["data_dir"] = options.get("data_dir") or prepared.data_dir()
        super().__init__(config=config, **options | {"file_format": "array_record"})

    def _info(self) -> tfds.core.DatasetInfo:
        shape = self.dataset.stored_shape
        features = {
            "image": tfds.features.Tensor(shape=shape, dtype=np.uint8, encoding="bytes")
            if shape
            else tfds.features.Image(encoding_format="jpeg"),
            "label": tfds.features.ClassLabel(names=self.dataset.class_names),
            **dict.fromkeys(self.dataset.columns, np.int64),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
            homepage=self.dataset.homepage,
            disable_shuffling=True,
        )

    def download_and_prepare(self, **options: Any) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        options.setdefault("download_config", tfds.download.DownloadConfig(try_download_gcs=False))
        home = Path(self.data_dir_root) / self.name
        if self.is_prepared():
            return
        with cache.locked(home, "TFDS_DATA_DIR"):
            if self.is_prepared():  # by the job that held the lock
                self.info.read_from_directory(self.data_dir)
                return
            stale = [*home.glob("*/incomplete*")]  # left by a killed job
            if self._copy:
                stale += home.glob(f"{self._copy.place}_*")
            for folder in stale:
                shutil.rmtree(folder, ignore_errors=True)
            super().download_and_prepare(**options)

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Any]]:
        dataset = self.dataset
        family = dataset.name.removesuffix("_final").removesuffix("_extra")  # editions share files
        downloads = Path(self.data_dir_root) / "downloads" / "capsjax" / family
        files = self._copy.files if self._copy else download.fetch_all(dataset, downloads)
        logger.info("Preparing %s in %s. This is done once.", dataset.name, self.data_dir_root)
        with tempfile.TemporaryDirectory(prefix="unpacked", dir=self.data_dir) as scratch:
            paths = unpack_all(dataset, files, Path(scratch))
            splits = {name: _checked(dataset, paths, name) for name in dataset.counts}
        counts = {name: len(examples["label"]) for name, examples in splits.items()}
        if not self._copy and counts != dataset.counts:
            raise CapsjaxError(
                f"{_mismatch(dataset, counts)} Delete {downloads} to download them again, or set "
                "data.raw_dir to it to use them anyway."
            )
        return {name: [functools.partial(_records, name, part)] for name, part in splits.items()}

    def counts(self) -> dict[str, int]:
        return {str(name): split.num_examples for name, split in self.info.splits.items()}


def _checked(dataset: NamedDataset, files: dict[str, Path], split: str) -> Examples:
    examples, classes = dataset.read(files, split), len(dataset.class_names)
    labels, count = examples["label"], len(examples["image"])
    if len(labels) != count:
        fault = f"{len(labels):,} rows for {count:,} images. Use the files of one download."
    elif not count or labels.min() < 0 or labels.max() >= classes:
        fault = f"no labels, or labels beyond its {classes} classes. Are they another dataset's?"
    else:
        return examples
    raise CapsjaxError(f"The {split} files of {dataset.name} hold {fault}")


def _records(split: str, examples: Examples) -> Iterator[tuple[int, dict[str, Any]]]:
    rows = range(len(examples["label"]))
    for row in tqdm(rows, f"Preparing {split}", disable=None, leave=False, delay=1):
        yield row, {name: column[row] for name, column in examples.items()}


def _mismatch(dataset: NamedDataset, counts: dict[str, int]) -> str:
    found, official = (
        " and ".join(f"{count:,} {name}" for name, count in each.items())
        for each in (counts, dataset.counts)
    )
    return f"These files of {dataset.name} hold {found} images; the official ones, {official}."


BUILDERS: dict[str, type[NamedBuilder]] = {
    name: type(f"capsjax_{name}", (NamedBuilder,), {"dataset": dataset, "__module__": __name__})
    for name, dataset in DATASETS.items()
}


def _builder(dataset: NamedDataset, copy: LocalCopy | None) -> NamedBuilder:
    """The dataset's builder. Without `copy`, it reuses any complete one prepared earlier."""
    builder = BUILDERS[dataset.name](copy=copy)
    if copy is None and not builder.is_prepared():
        home = Path(builder.data_dir_root) / builder.name
        for info in sorted(home.glob(f"*/{builder.version}/dataset_info.json")):
            earlier = type(builder)(config=info.parent.parent.name)
            if earlier.counts() == dataset.counts:
                return earlier
    return builder


def load(name: str, copy: LocalCopy | None, to: PictureFormat, folder: Path) -> SourceSplits:
    """Prepares the dataset if necessary, and stores it in `folder` in the format `to`."""
    dataset = DATASETS[name]
    with prepared.quietly():
        builder = _builder(dataset, copy)
        builder.download_and_prepare()
    loaded = prepared.read(builder, to, folder, dataset.columns)
    if builder.counts() != dataset.counts:
        loaded.warnings.append(_mismatch(dataset, builder.counts()))
    return loaded
