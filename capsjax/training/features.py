"""A frozen backbone's features, computed once for each image and view, and kept on disk."""

import dataclasses
import functools
import logging
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32
from tqdm.auto import tqdm

from capsjax.config import Config
from capsjax.data import Dataset, Split
from capsjax.data.cache import digest, locked
from capsjax.data.images.stacks import ImageStack, Rows, StreamedImages, image_hashes, open_stack
from capsjax.models import Output
from capsjax.models.blueprint import Weights
from capsjax.models.wrappers import mean_of_views
from capsjax.paths import cache_dir
from capsjax.recipe.objectives import Context
from capsjax.runs.identity import program_digest, weights_digest
from capsjax.tasks.batch import Batch
from capsjax.training.step import Learner

logger = logging.getLogger(__name__)

Reader = Callable[[Rows], Float[np.ndarray, "count height width channels"]]

_BATCH = 8
_SCANNED_TOGETHER = 256


def views_of(config: Config) -> list[tuple[int, bool]]:
    """Each cached view as (number, is mirrored). View 0 is the unaugmented image."""
    count = config.train.views if config.model.freeze_backbone else None
    mirrors = (False, True) if config.data.augment.flip else (False,)
    return [(view, is_mirrored) for view in range(count or 0) for is_mirrored in mirrors]


class HeadLearner(Learner):
    """Trains on the backbone's features, which take the place of a batch's images."""

    @functools.cached_property
    def example_form(self) -> jax.ShapeDtypeStruct:
        image = jax.ShapeDtypeStruct((1, *self.preprocessing.network_shape), jnp.float32)
        features = jax.eval_shape(self.backbone, self.blueprint.shapes, image)
        return jax.ShapeDtypeStruct(features.shape[1:], jnp.float32)

    def backbone(self, weights: Weights, pixels: Array) -> Array:
        """With `test_flip`, the mirror image's features follow as further channels."""
        network = self.blueprint.network(self.blueprint.shapes | weights)
        images = self.preprocessing.standardize(pixels)
        features = network.backbone(images)
        if network.test_flip:
            features = jnp.concatenate([features, network.backbone(jnp.flip(images, 2))], -1)
        return features.astype(jnp.float32)

    def _pixels(self, batch: Batch, keys: Array | None) -> Batch:
        return batch

    def _forward(self, network: Any, pixels: Array) -> Output:
        if not network.test_flip:
            return network.classify(pixels)
        features, mirrored = jnp.split(pixels, 2, -1)
        out = network.classify(features)
        return mean_of_views(out, network.classify(mirrored)) if network.deterministic else out

    def _context(self, step: Array | None, key: Array, batch: Batch) -> Context:
        return Context(step, key, None)  # a loss must not take features for pixels


class FeatureCache:
    """One file per backbone and view. Each record holds an image's hash and its features."""

    def __init__(self, learner: HeadLearner, weights: Weights) -> None:
        self._learner = learner
        self._weights = {n: x for n, x in sorted(weights.items()) if n.startswith("backbone/")}
        features = ("features", "<f4", learner.example_form.shape)
        self._record = np.dtype([("hash", "<u8"), ("check", "<u4"), features])
        self._checksum = weights_digest(self._weights)
        self._backbone = jax.jit(learner.backbone)

    def dataset(self, dataset: Dataset, views: list[tuple[int, bool]]) -> Dataset:
        """`dataset` as features. The test split's are computed only when they are first read."""
        splits = {"train": self._split(dataset.train, views)}
        for name in ("validation", "test"):
            if (split := getattr(dataset, name)) is not None:
                splits[name] = self._split(split, [(0, False)])
        for name in ("train", "validation"):
            if name in splits:
                splits[name].images[:1]  # compute now, so that step times cover only the head
        return dataclasses.replace(dataset, **splits)

    def _split(self, split: Split, views: list[tuple[int, bool]]) -> Split:
        """The split as features: every image in the first view, then the second, and so on."""
        readers = functools.cache(lambda: [self._reader(split.images, *view) for view in views])
        form = self._learner.example_form

        def read(rows: Rows) -> np.ndarray:
            features = np.empty((len(rows), *form.shape), form.dtype)
            view, image = divmod(rows, len(split))
            for place, reader in enumerate(readers()):
                features[view == place] = reader(image[view == place])
            return features

        labels = np.concatenate([split.labels] * len(views))
        return Split(StreamedImages(read, np.arange(len(labels)), form.shape, form.dtype), labels)

    def _reader(self, images: ImageStack, view: int, is_mirrored: bool) -> Reader:
        """A reader of the view's features. It first computes those that the file lacks."""
        hashes = image_hashes(images)
        pixels = jax.jit(functools.partial(self._pixels, view=view, is_mirrored=is_mirrored))
        blank = np.zeros((_BATCH, *images.shape[1:]), images.dtype), np.zeros(_BATCH, np.uint32)
        # The traced programs capture every setting, and any user code, that changes a feature.
        programs = (program_digest(pixels.trace(*blank)), self._program)
        path = cache_dir("features") / digest([*programs, self._checksum])
        with locked(path, "CAPSJAX_CACHE_DIR"), path.open("ab") as file:
            file.truncate(path.stat().st_size // self._record.itemsize * self._record.itemsize)
            places = self._places(path)
            new = {key: row for row, key in enumerate(hashes.tolist()) if key not in places}
            if new:
                logger.info("Running the backbone on %s images.", f"{len(new):,}")
            missing, end = np.array([*new.values()]), path.stat().st_size // self._record.itemsize
            weights = jax.device_put(self._weights) if new else {}
            for start in tqdm(range(0, len(new), _BATCH), unit="batch", leave=False, disable=None):
                rows = np.resize(missing[start : start + _BATCH], _BATCH)
                records = np.empty(_BATCH, self._record)
                records["hash"] = hashes[rows]
                viewed = pixels(images[rows], hashes[rows].astype(np.uint32))
                records["features"] = self._backbone(weights, viewed)
                records["check"] = list(map(_check, records))
                file.write(records[: len(new) - start].tobytes())
            file.flush()
            stack = open_stack(path, (), self._record)
        places |= {key: end + offset for offset, key in enumerate(new)}
        stored = np.array([places[key] for key in hashes.tolist()])
        return lambda rows: stack[stored[rows]]["features"]

    @functools.cached_property
    def _program(self) -> str:
        pixels = np.zeros((_BATCH, *self._learner.preprocessing.network_shape), np.float32)
        return program_digest(self._backbone.trace(self._weights, pixels))

    def _pixels(
        self, images: Array, hashes: UInt32[Array, " batch"], view: int, is_mirrored: bool
    ) -> Array:
        """A view's pixels. Its augmentation is seeded by the image, so every run can share it."""
        preprocessing, changes = self._learner.preprocessing, self._learner.recipe.changes
        if view == 0:
            pixels = preprocessing.pixels(images)
        else:
            keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(view), hashes)
            pixels = preprocessing.augment(keys, images, dataclasses.replace(changes, flip=False))
        return pixels[:, :, ::-1] if is_mirrored else pixels

    def _places(self, path: Path) -> dict[int, int]:
        """The row of each hash whose record is whole. A damaged one is computed again."""
        stack = open_stack(path, (), self._record)
        return {
            int(record["hash"]): row
            for start in range(0, len(stack), _SCANNED_TOGETHER)
            for row, record in enumerate(stack[start : start + _SCANNED_TOGETHER], start)
            if record["check"] == _check(record)
        }


def _check(record: Any) -> int:
    return zlib.crc32(record["features"].tobytes(), zlib.crc32(record["hash"].tobytes()))
