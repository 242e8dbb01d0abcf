"""Stacks of images, in memory or read on demand."""

import hashlib
import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int, Real, UInt64

Images = Real[np.ndarray, "count height width channels"]  # uint8 pixels, or float32 raw values
OneImage = Real[np.ndarray, "height width channels"]
Rows = Int[np.ndarray, "count"]

_CHUNK_BYTES = 4 * 2**20


@dataclass(frozen=True, eq=False)
class StreamedImages:
    """Images, or labels, that are read only when indexed. Indexing gives an ndarray."""

    read: Callable[[Rows], Images]
    rows: Rows
    image_shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.image_shape)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> np.ndarray:
        rows = np.asarray(self.rows[index])
        return self.read(rows.ravel()).reshape(rows.shape + self.image_shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


ImageStack = Images | StreamedImages


def open_stack(path: Path, image_shape: tuple[int, ...], dtype: np.dtype) -> StreamedImages:
    """Streams images from a file of raw bytes. A memory map would keep them resident."""
    size = prod(image_shape) * dtype.itemsize
    descriptor = os.open(path, os.O_RDONLY)  # kept open, so that a run survives its cache's removal

    def read(rows: Rows) -> Images:
        images = np.empty((len(rows), size), np.uint8)
        for image, row in zip(images, rows.tolist(), strict=True):
            image.data[:] = os.pread(descriptor, size, row * size)
        return images.view(dtype).reshape(len(rows), *image_shape)

    weakref.finalize(read, os.close, descriptor)
    return StreamedImages(read, np.arange(path.stat().st_size // size), image_shape, dtype)


def take(images: ImageStack, rows: Rows) -> ImageStack:
    """The given rows of `images`. Streamed images are not read."""
    if isinstance(images, StreamedImages):
        return replace(images, rows=images.rows[rows])
    return images[rows]


def reshaped(images: ImageStack, image_shape: tuple[int, ...]) -> StreamedImages:
    """The same values in another shape. Nothing is read or copied yet."""
    return StreamedImages(images.__getitem__, np.arange(len(images)), image_shape, images.dtype)


def chunk_length(image_shape: tuple[int, ...]) -> int:
    """How many images to handle at a time, so that memory does not grow with their number."""
    return max(1, _CHUNK_BYTES // max(1, prod(image_shape)))


def chunks(images: ImageStack) -> Iterator[np.ndarray]:
    step = chunk_length(images.shape[1:])
    for start in range(0, len(images), step):
        yield images[start : start + step]


def image_hashes(images: ImageStack) -> UInt64[np.ndarray, "count"]:
    """A 64-bit hash of each image's pixels."""
    digests = b"".join(
        hashlib.sha256(image).digest()[:8]
        for chunk in chunks(images)
        for image in np.ascontiguousarray(chunk)
    )
    return np.frombuffer(digests, "<u8")
