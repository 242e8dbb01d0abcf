"""Reading a split that TFDS has prepared."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from tqdm.auto import tqdm

from capsjax.data import cache
from capsjax.data.arrays import conform_batch
from capsjax.data.dataset import Split
from capsjax.data.decoding import read_pictures
from capsjax.data.formats import PictureFormat
from capsjax.errors import CapsjaxError


def records(builder: Any, split: str, image_key: str) -> Iterator[list[dict[str, Any]]]:
    """The examples, some hundreds at a time. Encoded images are left to our own decoder."""
    encoded = isinstance(builder.info.features[image_key], tfds.features.Image)
    decoders = {image_key: tfds.decode.SkipDecoding()} if encoded else None
    try:
        source = builder.as_data_source(split, decoders=decoders)
        for start in range(0, len(source), 256):
            yield source.__getitems__(list(range(start, min(start + 256, len(source)))))
    except (RuntimeError, ValueError, IndexError, OSError) as error:
        reason = " ".join(str(error).split())[:200]
        raise CapsjaxError(
            f"Cannot read {builder.data_dir} ({reason}). Delete it, to prepare it again."
        ) from None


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
        total = builder.info.splits[split].num_examples
        with tqdm(desc=f"Reading {split}", total=total, disable=None, leave=False, delay=1) as bar:
            for batch in records(builder, split, image_key):
                for name, column in values.items():
                    column += [int(example[name]) for example in batch]
                images = [example[image_key] for example in batch]
                if isinstance(images[0], bytes):
                    yield read_pictures(images, picture_format)
                else:
                    yield from (conform_batch(one[None], picture_format, split) for one in images)
                bar.update(len(batch))

    images = cache.store(path, pixels(), picture_format.shape)
    attributes = {name: np.array(column, np.int32) for name, column in values.items()}
    labels, groups = attributes.pop(label_key), attributes.pop("group", None)
    return Split(images, labels, groups, None, attributes)
