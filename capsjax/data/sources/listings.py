"""Labelled picture files, from a list of them to decoded splits."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from capsjax.data import cache
from capsjax.data.classes import Label, positions
from capsjax.data.dataset import SourceSplits, Split
from capsjax.data.images.conforming import shape_warnings
from capsjax.data.images.decoding import (
    RawPicture,
    UnreadablePicture,
    decode,
    in_parallel,
    shapes_of,
)
from capsjax.data.images.doubts import Doubts
from capsjax.data.images.formats import FormatRequest, PictureFormat, choose_format
from capsjax.data.images.stacks import Picture
from capsjax.data.labels import Labels
from capsjax.data.seen import FILE_HASH, file_hash

_SHAPES_READ = 200


class Entry(NamedTuple):
    path: str
    label: Label
    group: str | None = None


@dataclass(frozen=True)
class Listing:
    """What a folder or a table promises, before any picture is opened."""

    source: Path
    splits: dict[str, list[Entry]]
    class_names: tuple[str, ...]
    warnings: list[str] = field(default_factory=list)
    left_out: int = 0
    group_hints: dict[str, dict[str, str]] = field(default_factory=dict)

    def labels(self, entries: list[Entry]) -> Labels:
        return positions((entry.label for entry in entries), self.class_names)


def from_listing(listing: Listing, wanted: FormatRequest) -> SourceSplits:
    """Decodes the listed pictures, or finds them in the cache. Each broken one gets a warning."""

    def build(folder: Path) -> SourceSplits:
        training = [entry.path for entry in listing.splits.get("train", ())]
        if wanted.is_raw:  # whose shapes cost a whole decoding
            training = training[:: len(training) // _SHAPES_READ + 1]
        picture_format = choose_format(wanted, shapes_of(training, raw=wanted.is_raw))
        splits, broken, doubts = {}, [], Doubts(wanted, picture_format)
        for name, entries in listing.splits.items():
            kept: list[Entry] = []
            pictures = _readable(entries, picture_format, doubts, kept, broken)
            images = cache.store(folder / name, pictures, picture_format)
            if kept:
                groups = [entry.group for entry in kept if entry.group is not None]
                splits[name] = Split(
                    images,
                    listing.labels(kept),
                    positions(groups, [*dict.fromkeys(groups)]) if groups else None,
                    tuple(entry.path for entry in kept),
                    {FILE_HASH: np.array([file_hash(entry.path) for entry in kept], np.uint64)},
                )
        warnings = [f"Left out a broken picture: {error}." for error in broken] + doubts.warnings()
        if picture_format.shape[2] == 1 and wanted.is_raw:
            for shape in shapes_of(training[:1], raw=True):
                warnings += shape_warnings(shape[:2], picture_format.dtype, training[0])
        not_pixels = next((str(error) for error in broken if isinstance(error, RawPicture)), "")
        return SourceSplits(
            splits,
            listing.class_names,
            picture_format,
            warnings,
            len(broken),
            not_pixels,
            doubts.odd_metadata,
        )

    state = cache.digest(
        (name, entry.label, entry.group, cache.stamp(entry.path))
        for name, entries in listing.splits.items()
        for entry in entries
    )
    request = ("pictures", str(listing.source), sorted(listing.splits), wanted)
    loaded = cache.cached(request, cache.digest([state, listing.class_names]), build)
    loaded.warnings += listing.warnings
    loaded.left_out += listing.left_out
    loaded.group_hints = listing.group_hints
    return loaded


def _readable(
    entries: list[Entry],
    picture_format: PictureFormat,
    doubts: Doubts,
    kept: list[Entry],
    broken: list[UnreadablePicture],
) -> Iterator[Picture]:
    """The pictures that decode. Their entries are added to `kept`, and the rest to `broken`."""
    results = in_parallel(
        lambda index: decode(entries[index].path, picture_format, doubts),
        len(entries),
        picture_format,
    )
    for entry, result in zip(entries, results, strict=True):
        if isinstance(result, UnreadablePicture):
            broken.append(result)
        else:
            kept.append(entry)
            yield result
