"""Any other image classification set that TFDS knows, or has already prepared."""

import difflib
import importlib.util
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds

from capsjax.data import cache
from capsjax.data.dataset import SourceSplits
from capsjax.data.images.finding import missing
from capsjax.data.images.formats import DEFAULT_SIDE, FormatRequest, PictureFormat
from capsjax.data.named.prepared import data_dir, feature_keys, one_line, quietly, read
from capsjax.errors import CapsjaxError, unknown


def load(name: str, own: Sequence[str], raw_dir: str, resizing: FormatRequest) -> SourceSplits:
    """Loads a TFDS dataset such as "emnist/letters". `own` are our names, for spelling hints."""
    with quietly():
        builder = _builder(name, own)
        image_key, _ = feature_keys(builder)
        if not builder.is_prepared():
            _prepare(builder, raw_dir)
    height, width, channels = (*builder.info.features[image_key].shape, 1)[:3]
    height, width = (height, width) if height and width else (DEFAULT_SIDE, DEFAULT_SIDE)
    to = resizing.applied_to(PictureFormat(height, width, 1 if channels == 1 else 3, "pad"))
    request = (str(builder.data_dir), to)
    state = cache.digest(cache.stamp(Path(builder.data_dir) / "dataset_info.json"))
    return cache.cached(request, state, lambda folder: read(builder, to, folder, columns=()))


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


def _prepare(builder: Any, raw_dir: str) -> None:
    built_in = type(builder).__module__.startswith("tensorflow_datasets.")
    if built_in and importlib.util.find_spec("tensorflow") is None:  # before a long download
        raise _failure(builder.name, ImportError("No module named 'tensorflow'"))
    manual_dir = Path(raw_dir).expanduser() if raw_dir else None
    config = tfds.download.DownloadConfig(try_download_gcs=False, manual_dir=manual_dir)
    with cache.locked(data_dir() / builder.name, "TFDS_DATA_DIR"):
        try:
            if builder.is_prepared():  # by the job that held the lock
                builder.info.read_from_directory(builder.data_dir)
            else:
                builder.download_and_prepare(download_config=config, file_format="array_record")
        except Exception as error:
            raise _failure(builder.name, error) from error


def _failure(name: str, error: Exception) -> CapsjaxError:
    if isinstance(error, ImportError) and "'tensorflow'" in str(error):
        return CapsjaxError(f"Install capsjax's tensorflow extra: TFDS needs it for {name}.")
    return CapsjaxError(f"TFDS cannot prepare {name}: {one_line(error)}")
