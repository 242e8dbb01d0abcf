"""Any other image classification set that TFDS knows, or has already prepared."""

import difflib
import importlib.util
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds

from capsjax.data import cache
from capsjax.data.dataset import SPLIT_NAMES, SourceSplits
from capsjax.data.images.finding import missing
from capsjax.data.images.formats import DEFAULT_SIDE, PictureFormat, Resizing
from capsjax.data.named.prepared import data_dir, one_line, quietly, read_split
from capsjax.errors import CapsjaxError, unknown


def load(name: str, own: Sequence[str], raw_dir: str, resizing: Resizing) -> SourceSplits:
    """The set called `name`, as in "emnist/letters". A wrong name may be one of `own`, mistyped."""
    with quietly():
        builder = _builder(name, own)
        keys = _keys(builder)
        if not builder.is_prepared():
            _prepare(builder, raw_dir)
    height, width, channels = (*builder.info.features[keys[0]].shape, 1)[:3]
    height, width = (height, width) if height and width else (DEFAULT_SIDE, DEFAULT_SIDE)
    picture_format = resizing.applied_to(PictureFormat(height, width, 1 if channels == 1 else 3))
    offered = [str(split) for split in builder.info.splits]
    if not any(SPLIT_NAMES.get(split) == "train" for split in offered):
        raise CapsjaxError(f"{name} has no training split, only {', '.join(offered)}.")

    def build(folder: Path) -> SourceSplits:
        class_names = tuple(builder.info.features[keys[1]].names)
        loaded = SourceSplits({}, class_names, picture_format)
        for theirs in offered:
            ours = SPLIT_NAMES.get(theirs)
            if ours and ours not in loaded.splits:
                split = read_split(builder, theirs, keys, (), picture_format, folder / ours)
                if len(split) and split.labels.min() >= 0:  # TFDS gives -1 for a withheld label
                    loaded.splits[ours] = split
                    continue
            why = "lacks labels" if ours else "is not train, validation or test"
            if ours == "train":
                raise CapsjaxError(f"The training split of {name} {why}.")
            loaded.warnings.append(f"Left out the {theirs} split of {name}, which {why}.")
            loaded.left_out += builder.info.splits[theirs].num_examples
        return loaded

    state = cache.digest(cache.stamp(Path(builder.data_dir) / "dataset_info.json"))
    return cache.cached((str(builder.data_dir), picture_format), state, build)


def _builder(name: str, own: Sequence[str]) -> Any:
    # Community datasets are left out, as listing them asks a server.
    known = tfds.list_builders(with_community_datasets=False)
    base = re.split("[/:]", name)[0]
    if base not in known and not (base.isidentifier() and (data_dir() / base).is_dir()):
        if "/" in name or "." in name:
            raise missing(Path(name), "data.source")
        here = [path.name for path in Path().glob("[!.]*") if path.is_dir()]
        nearest = difflib.get_close_matches(name.lower(), [*own, *here], n=1, cutoff=0.7)
        nearest = nearest or difflib.get_close_matches(name.lower(), [*own, *known], n=1)
        mend = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(own)}."
        raise CapsjaxError(f"data.source {name!r} is neither a dataset nor a path. {mend}")
    try:
        return tfds.builder(name, data_dir=data_dir())
    except Exception as error:  # a builder is other people's code
        if "BuilderConfig" in str(error) and base in known:
            editions = [f"{base}/{each.name}" for each in tfds.builder_cls(base).BUILDER_CONFIGS]
            raise unknown("data.source", name, editions or [base]) from None
        raise _failure(name, error) from error


def _keys(builder: Any) -> tuple[str, str]:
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


def _prepare(builder: Any, raw_dir: str) -> None:
    built_in = type(builder).__module__.startswith("tensorflow_datasets.")
    if built_in and importlib.util.find_spec("tensorflow") is None:
        raise _needs_tensorflow(builder.name)  # now, and not after a long download
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    if raw_dir:
        config = replace(config, manual_dir=Path(raw_dir).expanduser())
    with cache.locked(data_dir() / builder.name, "TFDS_DATA_DIR"):
        try:
            if builder.is_prepared():  # by the job that held the lock
                builder.info.read_from_directory(builder.data_dir)
            else:
                builder.download_and_prepare(download_config=config, file_format="array_record")
        except Exception as error:
            raise _failure(builder.name, error) from error


def _needs_tensorflow(name: str) -> CapsjaxError:
    return CapsjaxError(
        f"TFDS needs TensorFlow to prepare {name}. Install capsjax's tensorflow extra."
    )


def _failure(name: str, error: Exception) -> CapsjaxError:
    if isinstance(error, ImportError) and "'tensorflow'" in str(error):
        return _needs_tensorflow(name)
    return CapsjaxError(f"TFDS cannot prepare {name}: {one_line(error)}")
