"""Reading a split that TFDS has prepared."""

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
from capsjax.data.dataset import Split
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
    """Holds back what TFDS prints and logs in the normal course of things."""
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
    """Each record lies between its length with a checksum, and a checksum of its own."""
    with Path(path).open("rb") as file:
        while header := file.read(12):
            yield file.read(int.from_bytes(header[:8], "little"))
            file.read(4)


def _examples(builder: Any, split: str, image_key: str) -> Iterator[dict[str, Any]]:
    """An encoded image stays encoded, so that the same decoder reads it as any other."""
    features, info = builder.info.features, builder.info.splits[split]
    encoded = isinstance(features[image_key], tfds.features.Image)
    decoders = {image_key: tfds.decode.SkipDecoding()} if encoded else None
    count = 0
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
        for example in examples:
            count += 1
            yield example
        if count != info.num_examples:
            raise ValueError(f"{count:,} of {info.num_examples:,} {split} examples are there")
    except Exception as error:  # each format and feature has its own kinds
        raise CapsjaxError(
            f"Cannot read {builder.data_dir} ({one_line(error)}). Delete it, to prepare it again."
        ) from error


def read_split(
    builder: Any,
    split: str,
    keys: tuple[str, str],
    columns: Sequence[str],
    picture_format: PictureFormat,
    path: Path,
) -> Split:
    """Stores the images under the first of `keys` at `path`. The second key is the label's."""
    image_key, label_key = keys
    values: dict[str, list[int]] = {name: [] for name in (label_key, *columns)}

    def pixels() -> Iterator[np.ndarray]:
        examples = _examples(builder, split, image_key)
        total = builder.info.splits[split].num_examples
        with tqdm(desc=f"Reading {split}", total=total, disable=None, leave=False, delay=1) as bar:
            while batch := list(islice(examples, _BATCH)):
                for name, column in values.items():
                    column += [int(example[name]) for example in batch]
                images = [example[image_key] for example in batch]
                if isinstance(images[0], bytes):
                    yield read_pictures(images, picture_format)
                else:
                    yield from (conform_batch(one[None], picture_format, split) for one in images)
                bar.update(len(batch))

    images = cache.store(path, pixels(), picture_format)
    attributes = {name: np.array(column, np.int32) for name, column in values.items()}
    labels, groups = attributes.pop(label_key), attributes.pop("group", None)
    return Split(images, labels, groups, None, attributes)
