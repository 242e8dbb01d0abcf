"""Segments an input of any size in overlapping windows, each of which labels its middle part.

So only one batch of scores is held at a time. An export carries a copy of this file.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from capsjax.data.images.portable import Format
from capsjax.data.segmentation.scans import Gridded, as_stored, gridded, oriented, read_scan

_OVERLAP = 0.25  # the least overlap of neighbouring windows


class Span(NamedTuple):
    """Along one axis: a window's start, the input pixels it labels, and their positions in it."""

    start: int
    own: slice
    places: np.ndarray


class Tile(NamedTuple):
    """One window of the input whose index is `number`."""

    number: int
    scan: Gridded
    spans: tuple[Span, ...]


def spans(size: int, own_size: int, window: int) -> list[Span]:
    """The windows along an axis of `size` on the network's grid and `own_size` on the input's."""
    count = 1 + max(math.ceil((size - window) / (window * (1 - _OVERLAP))), 0)
    starts = np.linspace(0, size - window, count) if count > 1 else [(size - window) / 2]
    starts = np.floor(starts).astype(int)
    places = ((np.arange(own_size) + 0.5) * (size / own_size) - 0.5).clip(0, size - 1)
    ends = [0, *np.searchsorted(places, (starts[:-1] + starts[1:] + window - 1) / 2), own_size]
    return [
        Span(start, slice(first, last), (places[first:last] - start).clip(0, window - 1))
        for start, (first, last) in zip(starts.tolist(), itertools.pairwise(ends), strict=True)
    ]


def windows_of(tiles: Sequence[Tile], to: Format, count: int) -> np.ndarray:
    """A batch of `count` standardised windows. Outside the input they are 0, the mean."""
    batch = np.zeros((count, *to.window, to.channels), np.float32)
    for window, (_, scan, along) in zip(batch, tiles, strict=False):
        starts = [span.start for span in along]
        inside = (slice(max(x, 0), x + side) for x, side in zip(starts, to.window, strict=True))
        part = scan.values[tuple(inside)]
        place = (
            slice(max(-x, 0), max(-x, 0) + n) for x, n in zip(starts, part.shape, strict=False)
        )
        window[tuple(place)] = (part - scan.mean) / scan.deviation
    return batch


def segmented(
    score: Callable[[list[Tile]], Any], scans: Iterable[Gridded], to: Format, count: int
) -> Iterator[np.ndarray]:
    """Yields each scan's mask, on its own grid. `score` scores up to `count` windows at a time."""
    masks: dict[int, np.ndarray] = {}

    def every_tile() -> Iterator[Tile]:
        for number, scan in enumerate(scans):
            masks[number] = np.empty(scan.sides, np.uint8)
            for along in itertools.product(*map(spans, scan.values.shape, scan.sides, to.window)):
                yield Tile(number, scan, along)

    coming = every_tile()
    while tiles := list(itertools.islice(coming, count)):
        for tile, scores in zip(tiles, np.asarray(score(tiles)), strict=False):
            for axis, span in enumerate(tile.spans):
                scores = _interpolated(scores, span.places, axis)
            masks[tile.number][tuple(span.own for span in tile.spans)] = scores.argmax(-1)
        yield from (masks.pop(number) for number in list(masks) if number < tiles[-1].number)
    yield from masks.values()


def _interpolated(scores: np.ndarray, places: np.ndarray, axis: int) -> np.ndarray:
    below = places.astype(int)
    share = (places - below).astype(np.float32).reshape(-1, *[1] * (scores.ndim - axis - 1))
    first = scores.take(below, axis)
    if not share.any():
        return first
    return first + share * (scores.take(below + 1, axis, mode="clip") - first)


def segment(run: Callable[[np.ndarray], Any], image: Any, about: dict[str, Any]) -> np.ndarray:
    """An input's mask, as indices into `about["class_names"]`, just as `predict` gives it.

    Args:
        run: maps a batch of windows to the exported model's scores.
        image: a path, a Pillow image or an array, or a dict of them by `about["modalities"]`.
        about: the content of the export's JSON file.
    """
    to = SimpleNamespace(**about)
    scan = oriented(read_scan(image, len(to.window), to.fills_markers), to)
    (mask,) = segmented(lambda x: run(windows_of(x, to, len(x))), [gridded(scan, to)], to, 4)
    return as_stored(mask, scan)
