"""A TFDS builder for each official dataset, none of which needs TensorFlow.

Importing this module registers them as `capsjax_gtsrb`, `capsjax_mnist` and so on. They keep the
pictures at their original size, in the original order.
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
from capsjax.data.named import DATASETS, download, local_copies
from capsjax.data.named.description import Examples, NamedDataset
from capsjax.data.named.prepared import data_dir, quietly, read_split
from capsjax.errors import CapsjaxError

logger = logging.getLogger(__name__)

_DOWNLOADED = "download"


class NamedBuilder(ShardBasedBuilder, skip_registration=True):
    """Prepares `dataset` from a local copy of its files, or from a download.

    Built shard by shard, because TFDS's shuffler needs TensorFlow for a split over 1000 MiB.
    """

    VERSION = tfds.core.Version("1.0.0")
    dataset: ClassVar[NamedDataset]

    def __init__(self, *, copy: local_copies.LocalCopy | None = None, **options: Any) -> None:
        self._copy, self._scratch = copy, Path()
        name = options.pop("config", None) or (copy.name if copy else _DOWNLOADED)
        config = tfds.core.BuilderConfig(name=name) if isinstance(name, str) else name
        options |= {
            "data_dir": options.get("data_dir") or data_dir(),
            "file_format": "array_record",
        }
        super().__init__(config=config, **options)

    def _info(self) -> tfds.core.DatasetInfo:
        shape = self.dataset.stored_shape
        features = {
            "image": tfds.features.Tensor(shape=shape, dtype=np.uint8, encoding="bytes")
            if shape
            else tfds.features.Image(encoding_format="jpeg"),
            "label": tfds.features.ClassLabel(names=self.dataset.class_names),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(
                features | dict.fromkeys(self.dataset.columns, np.int64)
            ),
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
            stale = [*home.glob("unpacked*"), *home.glob("*/incomplete*")]  # of a killed job
            if self._copy:
                stale += home.glob(f"{self._copy.place}_*")
            for folder in stale:
                shutil.rmtree(folder, ignore_errors=True)
            home.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(prefix="unpacked", dir=home) as scratch:
                self._scratch = Path(scratch)
                super().download_and_prepare(**options)

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Any]]:
        dataset = self.dataset
        downloads = Path(self.data_dir_root) / "downloads" / "capsjax" / dataset.family
        files = self._copy.files if self._copy else download.fetch_all(dataset, downloads)
        logger.info("Preparing %s in %s. This is done once.", dataset.name, self.data_dir_root)
        splits = dataset.read(local_copies.unpack_all(dataset, files, self._scratch))
        for name, examples in splits.items():
            labels = examples.columns["label"]
            if not len(labels) or labels.min() < 0 or labels.max() >= len(dataset.class_names):
                raise CapsjaxError(
                    f"The {name} files of {dataset.name} hold no labels, or labels beyond its "
                    f"{len(dataset.class_names)} classes. Are they another dataset's?"
                )
        counts = {name: len(examples.images) for name, examples in splits.items()}
        if not self._copy and counts != dataset.counts:
            raise CapsjaxError(
                f"{_mismatch(dataset, counts)} Delete {downloads} to download them again, or set "
                "data.raw_dir to it to use them anyway."
            )
        return {name: [functools.partial(_records, name, part)] for name, part in splits.items()}

    def counts(self) -> dict[str, int]:
        return {str(name): split.num_examples for name, split in self.info.splits.items()}


def _records(split: str, examples: Examples) -> Iterator[tuple[int, dict[str, Any]]]:
    columns = {name: values.tolist() for name, values in examples.columns.items()}
    images = tqdm(examples.images, f"Preparing {split}", disable=None, leave=False, delay=1)
    for index, image in enumerate(images):
        yield index, {"image": image} | {name: values[index] for name, values in columns.items()}


def _mismatch(dataset: NamedDataset, counts: dict[str, int]) -> str:
    found, official = (
        " and ".join(f"{count:,} {name}" for name, count in each.items())
        for each in (counts, dataset.counts)
    )
    return f"These files of {dataset.name} hold {found} pictures; the official ones, {official}."


BUILDERS: dict[str, type[NamedBuilder]] = {
    name: type(
        "Capsjax" + name.title().replace("_", ""),
        (NamedBuilder,),
        {"name": f"capsjax_{name}", "dataset": dataset, "__module__": __name__},
    )
    for name, dataset in DATASETS.items()
}


def _builder(dataset: NamedDataset, copy: local_copies.LocalCopy | None) -> NamedBuilder:
    """Without a copy to read, any whole one that was prepared before spares the download."""
    builder = BUILDERS[dataset.name](copy=copy)
    if copy is None and not builder.is_prepared():
        home = Path(builder.data_dir_root) / builder.name
        for info in sorted(home.glob(f"*/{builder.version}/dataset_info.json")):
            earlier = type(builder)(config=info.parent.parent.name)
            if earlier.counts() == dataset.counts:
                return earlier
    return builder


def load(
    dataset: NamedDataset,
    copy: local_copies.LocalCopy | None,
    picture_format: PictureFormat,
    folder: Path,
) -> SourceSplits:
    """Prepares the dataset if need be, and stores it in `folder` in the format."""
    with quietly():
        builder = _builder(dataset, copy)
        builder.download_and_prepare()
    splits = {
        name: read_split(
            builder, name, ("image", "label"), dataset.columns, picture_format, folder / name
        )
        for name in dataset.counts
    }
    whole = builder.counts() == dataset.counts
    warnings = [] if whole else [_mismatch(dataset, builder.counts())]
    return SourceSplits(splits, dataset.class_names, picture_format, warnings)
