"""Labelled picture files, from a list of them to decoded splits."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from capsjax.data import cache
from capsjax.data.classes import Labels, positions
from capsjax.data.dataset import SourceSplits, Split
from capsjax.data.images.decoding import UnreadablePicture, decode, in_parallel, shapes_of
from capsjax.data.images.formats import FormatRequest, PictureFormat, choose_format
from capsjax.data.images.stacks import Picture


class Entry(NamedTuple):
    path: str
    label: str
    group: str | None = None


@dataclass(frozen=True)
class Listing:
    """What a folder or a table promises, before any picture is opened."""

    source: Path
    splits: dict[str, list[Entry]]
    class_names: tuple[str, ...]
    warnings: list[str] = field(default_factory=list)
    left_out: int = 0

    def labels(self, entries: list[Entry]) -> Labels:
        return positions((entry.label for entry in entries), self.class_names)


def from_listing(listing: Listing, wanted: FormatRequest) -> SourceSplits:
    """Decodes the listed pictures, or finds them in the cache. Each broken one gets a warning."""

    def build(folder: Path) -> SourceSplits:
        training = (entry.path for entry in listing.splits.get("train", ()))
        picture_format = choose_format(wanted, shapes_of(training))
        splits, broken = {}, []
        for name, entries in listing.splits.items():
            kept: list[Entry] = []
            pictures = _readable(entries, picture_format, kept, broken)
            images = cache.store(folder / name, pictures, picture_format.shape)
            if kept:
                groups = [entry.group for entry in kept if entry.group is not None]
                splits[name] = Split(
                    images,
                    listing.labels(kept),
                    positions(groups, [*dict.fromkeys(groups)]) if groups else None,
                    tuple(entry.path for entry in kept),
                )
        return SourceSplits(splits, listing.class_names, picture_format, broken, len(broken))

    state = cache.digest(
        (name, entry.label, entry.group, cache.stamp(entry.path))
        for name, entries in listing.splits.items()
        for entry in entries
    )
    request = ("pictures", str(listing.source), sorted(listing.splits), wanted)
    collection = cache.cached(request, cache.digest([state, listing.class_names]), build)
    collection.warnings += listing.warnings
    collection.left_out += listing.left_out
    return collection


def _readable(
    entries: list[Entry], picture_format: PictureFormat, kept: list[Entry], broken: list[str]
) -> Iterator[Picture]:
    """The pictures that decode. Their entries are added to `kept`, and the rest to `broken`."""
    results = in_parallel(
        lambda index: decode(entries[index].path, picture_format), len(entries), picture_format
    )
    for entry, result in zip(entries, results, strict=True):
        if isinstance(result, UnreadablePicture):
            broken.append(f"Left out a broken picture: {result}.")
        else:
            kept.append(entry)
            yield result
