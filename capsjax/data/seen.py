"""Recognises images that a run has seen, wherever they turn up again."""

import dataclasses
import hashlib
import io
from collections.abc import Callable
from typing import Self

import numpy as np
from jaxtyping import Bool, UInt64

from capsjax.data.dataset import FILE_HASH, GROUP_HASH, Split
from capsjax.data.images.formats import PictureFormat
from capsjax.data.segmentation.formats import CaseFormat


def file_hash(path: str) -> int:
    """A hash of a file's bytes. Unlike a hash of pixels, it does not depend on Pillow's version."""
    # A Path, a buffer or `file_digest` would each cost more than hashing a small file does.
    with io.FileIO(path) as file:
        return int.from_bytes(hashlib.sha256(file.readall()).digest()[:8])


@dataclasses.dataclass(frozen=True, eq=False)
class Seen:
    """A set of images, by hashes of their files, their groups, and their pixels in `formats`."""

    hashes: UInt64[np.ndarray, " hashes"] = dataclasses.field(
        default_factory=lambda: np.empty(0, np.uint64)
    )
    formats: frozenset[PictureFormat] = frozenset()

    @classmethod
    def of(cls, split: Split | None, picture_format: PictureFormat) -> Self:
        # A segmenter's images are hashed as they are stored.
        is_whole = isinstance(picture_format, CaseFormat)
        formats = frozenset([] if is_whole else [picture_format.unchecked])
        return cls() if split is None else cls(np.unique(_hashes(split)), formats)

    def __or__(self, other: "Seen") -> "Seen":
        return Seen(np.union1d(self.hashes, other.hashes), self.formats | other.formats)

    def __bool__(self) -> bool:
        return bool(len(self.hashes))

    def among(self, split: Split) -> Bool[np.ndarray, " count"]:
        """Which images of `split` were seen, or belong to a group that was."""
        if not self:
            return np.zeros(len(split), bool)
        return np.isin(_hashes(split), self.hashes).any(0)

    def has_images(self, split: Split) -> Bool[np.ndarray, " count"]:
        """Like `among`, but a shared group does not count."""
        return np.isin(_image_hashes(split), self.hashes).any(0)

    def among_any_size(
        self, split: Split, own: PictureFormat, read: Callable[[PictureFormat], Split]
    ) -> Bool[np.ndarray, " count"]:
        """Which images of `split` (in format `own`) were seen. `read` gives it in other formats."""
        formats = {dataclasses.replace(x, axes=own.axes) for x in self.formats} - {own.unchecked}
        fitting = (x for x in formats if x.values == own.values)
        others = [read(x) for x in fitting if not own.is_raw or x.channels == own.channels]
        # A file may be readable in only one of the formats. Then only its file hash can match.
        return np.any([self.among(x) for x in (split, *others) if len(x) == len(split)], axis=0)


def _image_hashes(split: Split) -> UInt64[np.ndarray, "kinds count"]:
    """Of each image's pixels, and of its file or files."""
    pixels = split.hashes
    return np.column_stack([pixels, split.attributes.get(FILE_HASH, pixels)]).T


def _hashes(split: Split) -> UInt64[np.ndarray, "kinds count"]:
    images, groups = _image_hashes(split), np.transpose(split.attributes.get(GROUP_HASH, ()))
    return np.stack([*images, *(np.where(x, x, images[0]) for x in groups)])
