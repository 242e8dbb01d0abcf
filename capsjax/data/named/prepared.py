"""Reading a set that TFDS has prepared."""

import io
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from tqdm.auto import tqdm

from capsjax.data import cache
from capsjax.data.dataset import SPLIT_NAMES, SourceSplits, Split
from capsjax.data.images.conforming import conform_batch
from capsjax.data.images.decoding import read_pictures
from capsjax.data.images.formats import PictureFormat
from capsjax.errors import CapsjaxError
from capsjax.global_state import keeping_global_state
from capsjax.paths import local_path

_BATCH = 256


def data_dir() -> Path:
    """Where TFDS keeps datasets. TFDS itself reads the variable only when it is imported."""
    root = os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    return local_path(root, "TFDS_DATA_DIR").absolute()


@contextmanager
def quietly() -> Iterator[None]:
    """Suppresses TFDS's routine printing and logging."""
    absl = logging.getLogger("absl")
    level = absl.level
    absl.setLevel(logging.ERROR)
    try:
        with keeping_global_state(), redirect_stdout(io.StringIO()):
            yield
    finally:
        absl.setLevel(level)


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__


def _tfrecords(path: str) -> Iterator[bytes]:
    """Yields a TFRecord file's records. Each has a 12-byte header and a 4-byte checksum."""
    with Path(path).open("rb") as file:
        while header := file.read(12):
            yield file.read(int.from_bytes(header[:8], "little"))
            file.read(4)


def feature_keys(builder: Any) -> tuple[str, str]:
    """The features that hold the image and its class."""
    features = builder.info.features
    for image, label in ((builder.info.supervised_keys or (None, None))[:2], ("image", "label")):
        if (
            all(isinstance(key, str) and key in features for key in (image, label))
            and isinstance(features[image], tfds.features.Image | tfds.features.Tensor)
            and len(features[image].shape) in (2, 3)
            and isinstance(features[label], tfds.features.ClassLabel)
        ):
            return str(image), str(label)
    raise CapsjaxError(f"{builder.name} is not a set of images that have one class each.")


def _examples(builder: Any, split: str, image_key: str) -> Iterator[dict[str, Any]]:
    """Yields a split's examples. Images stay encoded, so that our own decoder reads them."""
    features, info = builder.info.features, builder.info.splits[split]
    encoded = isinstance(features[image_key], tfds.features.Image)
    decoders = {image_key: tfds.decode.SkipDecoding()} if encoded else None
    try:
        if builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD):
            # TFDS's default format, which it reads only through TensorFlow.
            records = (record for path in info.filepaths for record in _tfrecords(str(path)))
            examples = (features.deserialize_example_np(r, decoders=decoders) for r in records)
        else:
            with quietly():
                source = builder.as_data_source(split, decoders=decoders)
            rows = range(len(source))
            batches = (list(rows[start : start + _BATCH]) for start in rows[::_BATCH])
            examples = (example for batch in batches for example in source.__getitems__(batch))
        count, total = 0, info.num_examples
        bar = tqdm(examples, f"Reading {split}", total, disable=None, leave=False, delay=1)
        for example in bar:
            count += 1
            yield example
        if count != total:
            raise ValueError(f"{count:,} of {total:,} {split} examples are there")
    except Exception as error:  # each format and feature has its own kinds
        raise CapsjaxError(
            f"Cannot read {builder.data_dir} ({one_line(error)}). Delete it, to prepare it again."
        ) from error


def _split(builder: Any, name: str, to: PictureFormat, path: Path, columns: Sequence[str]) -> Split:
    image_key, label_key = feature_keys(builder)
    values: dict[str, list[int]] = {key: [] for key in (label_key, *columns)}

    def pixels() -> Iterator[np.ndarray]:
        examples = _examples(builder, name, image_key)
        while batch := list(islice(examples, _BATCH)):
            for key, column in values.items():
                column += [int(example[key]) for example in batch]
            images = [example[image_key] for example in batch]
            if isinstance(images[0], bytes):
                yield read_pictures(images, to)
            else:
                yield from (conform_batch(one[None], to, name) for one in images)

    images = cache.store(path, pixels(), to)
    attributes = {key: np.array(column, np.int32) for key, column in values.items()}
    labels, groups = attributes.pop(label_key), attributes.pop("group", None)
    return Split(images, labels, groups, attributes=attributes)


def read(builder: Any, to: PictureFormat, folder: Path, columns: Sequence[str]) -> SourceSplits:
    """Stores the splits in `folder`. `columns` are the further features to keep."""
    loaded = SourceSplits({}, tuple(builder.info.features[feature_keys(builder)[1]].names), to)
    for theirs, info in builder.info.splits.items():
        ours = SPLIT_NAMES.get(theirs)
        if ours and ours not in loaded.splits:
            split = _split(builder, theirs, to, folder / ours, columns)
            if len(split) and split.labels.min() >= 0:  # TFDS gives -1 for a withheld label
                loaded.splits[ours] = split
                continue
        why = "lacks labels" if ours else "is not train, validation or test"
        loaded.warnings.append(f"Left out the {theirs} split of {builder.name}, which {why}.")
        loaded.left_out += info.num_examples
    if "train" not in loaded.splits:
        offered = ", ".join(builder.info.splits)
        raise CapsjaxError(f"{builder.name} has no training split with labels, only {offered}.")
    return loaded
