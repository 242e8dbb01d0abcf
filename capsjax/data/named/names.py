"""Datasets that are asked for by name."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from capsjax.data import cache
from capsjax.data.dataset import SourceSplits, Split
from capsjax.data.images.conforming import conform_batch
from capsjax.data.images.finding import absolute, missing
from capsjax.data.images.formats import FormatRequest, Resizing
from capsjax.data.named import DATASETS, gtsrb, imagewoof, local_copies, mnist
from capsjax.data.named.derived import DERIVED
from capsjax.global_state import keeping_global_state

SAMPLE = "fashion_mnist_sample"
NAMES = (*DATASETS, *DERIVED, SAMPLE)


def load(name: str, raw_dir: str, resizing: FormatRequest) -> SourceSplits:
    """One of the project's datasets, or any other in the TFDS catalogue."""
    if name == SAMPLE:
        return _sample(resizing)
    if name in DERIVED:
        return _derived(name, raw_dir, resizing)
    if name not in DATASETS:
        if name.startswith((".", "/", "~")) or name.lower().endswith((".csv", ".npz", "/")):
            raise missing(absolute(name), "data.source")
        with keeping_global_state():
            from capsjax.data.named import catalogue

        return catalogue.load(name, NAMES, raw_dir, resizing)

    picture_format = resizing.applied_to(DATASETS[name].picture_format)
    copy = local_copies.find_copy(DATASETS[name], absolute(raw_dir)) if raw_dir else None

    def build(folder: Path) -> SourceSplits:
        with keeping_global_state():  # TFDS takes seconds to import, which a cached load saves
            from capsjax.data import builders

        return builders.load(name, copy, picture_format, folder)

    request = (name, copy and copy.place, os.environ.get("TFDS_DATA_DIR"), picture_format)
    return cache.cached(request, copy.state if copy else "", build)


def aliases(class_names: Sequence[str]) -> dict[str, str]:
    """Maps the class names in a named dataset's official files to ours, where they differ."""
    if tuple(class_names) == gtsrb.GTSRB.class_names:
        return {f"{at:{form}}": name for at, name in enumerate(class_names) for form in ("d", "05")}
    return imagewoof.BREEDS if tuple(class_names) == imagewoof.IMAGEWOOF.class_names else {}


def _derived(name: str, raw_dir: str, resizing: FormatRequest) -> SourceSplits:
    base, derive, side = DERIVED[name]
    source = load(base, raw_dir, Resizing() if side else resizing)
    splits, picture_format = dict(derive(source.splits)), source.picture_format
    if side:
        picture_format = resizing.applied_to(replace(picture_format, height=side, width=side))
        for part, split in splits.items():
            images = conform_batch(split.images[:], picture_format, name)
            splits[part] = replace(split, images=images)
    return SourceSplits(splits, source.class_names, picture_format, source.warnings)


def _sample(resizing: FormatRequest) -> SourceSplits:
    to, splits = resizing.applied_to(mnist.FASHION_MNIST.picture_format), {}
    with np.load(Path(__file__).parent / "sample" / "fashion_mnist.npz") as file:
        for name in ("train", "test"):
            images = conform_batch(file[f"{name}_images"], to, SAMPLE)
            splits[name] = Split(images, file[f"{name}_labels"].astype(np.int32))
    return SourceSplits(splits, mnist.FASHION_MNIST.class_names, to)
