"""What the training values say about how to standardise them."""

import math
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Shaped

from capsjax.data.images.stacks import ImageStack, chunks

Moments = tuple[tuple[float, ...], tuple[float, ...]]
Bounds = tuple[tuple[float, ...], ...]  # the least and the most of each channel, or neither

LEAST_STD = 1 / 255  # one grey level, so that a blank image is not divided by zero

_LEAST_CASES = 12  # with fewer, any separability may be chance
_MARKER_GAP = 10  # a marker lies this many times the other values' range away from them
_UNBOUNDED = float(np.finfo(np.float32).max)
_PIXELS = (0, 1, 2)


def pixel_moments(images: ImageStack) -> Moments:
    """Each channel's mean and deviation, from exact counts of its 256 values."""
    counts = np.zeros((images.shape[-1], 256))
    for chunk in chunks(images):
        for channel, row in enumerate(counts):
            row += np.bincount(chunk[..., channel].ravel(), minlength=256)
    shares, levels = counts / counts.sum(axis=1, keepdims=True), np.arange(256) / 255
    mean = shares @ levels
    std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(axis=1))
    return tuple(mean.tolist()), tuple(np.maximum(std, LEAST_STD).tolist())


def raw_moments(images: ImageStack, bounds: Bounds) -> Moments:
    """Each channel's mean and deviation (1 if constant). Two passes keep a large offset exact."""

    def clipped() -> Iterator[np.ndarray]:
        return (
            np.clip(chunk, bounds[0], bounds[1]) if bounds else chunk for chunk in chunks(images)
        )

    count = math.prod(images.shape[:3])
    mean = np.sum([chunk.sum(_PIXELS, np.float64) for chunk in clipped()], 0) / count
    std = np.sqrt(sum(np.square(chunk - mean).sum(_PIXELS) for chunk in clipped()) / count)
    is_constant = std <= 1e-9 * np.abs(mean)
    return tuple(mean.tolist()), tuple(np.where(is_constant, 1, std).tolist())


def marker_bounds(images: ImageStack, low: tuple[float, ...], high: tuple[float, ...]) -> Bounds:
    """Bounds that move a far marker, such as -9999, close to all its channel's other values.

    Left where it is, it would flatten them. It stays a value of its own, so nothing is lost.
    """
    ends = np.array([low, high])
    may_mark = (ends <= -99) | (ends >= 999)  # a smaller value, such as a dose, is a measurement
    inner = ends[::-1].copy()  # the second lowest and the second highest

    def are_far() -> np.ndarray:
        return may_mark & (abs(ends - inner) > _MARKER_GAP * abs(inner - ends[::-1]))

    for x in chunks(images):
        inner[0] = np.minimum(inner[0], np.where(x > ends[0], x, np.inf).min(_PIXELS))
        inner[1] = np.maximum(inner[1], np.where(x < ends[1], x, -np.inf).max(_PIXELS))
        if not are_far().any():
            return ()
    others = inner - ends[::-1]  # their range without that end, pointing outwards
    is_far = are_far() & (others != 0)
    bounds = np.where(is_far, inner + others, [[-_UNBOUNDED], [_UNBOUNDED]])
    return tuple(map(tuple, bounds.tolist())) if is_far.any() else ()


def joined_bounds(first: Bounds, second: Bounds) -> Bounds:
    """The `first` bounds, and the `second` at the ends that those leave open."""
    if not (first and second):
        return first or second
    return tuple(map(tuple, np.where(np.abs(first) < _UNBOUNDED, first, second).tolist()))


def separability(
    levels: Float[np.ndarray, "points features"],
    classes: Shaped[np.ndarray, " points"],
    cases: Shaped[np.ndarray, " points"],
) -> float:
    """How well `levels` alone tell the classes, from 0 for chance to 1.

    It is the balanced accuracy of the nearest neighbour in the other half of the cases.
    """
    from scipy.spatial import KDTree  # slow to import

    if len(names := np.unique(classes)) < 2 or len(own := np.unique(cases)) < _LEAST_CASES:
        return 0.0
    is_first = np.isin(cases, np.random.RandomState(0).permutation(own)[::2])
    found = np.empty_like(classes)
    for half in (is_first, ~is_first):
        found[half] = classes[~half][KDTree(levels[~half]).query(levels[half])[1]]
    recall = np.mean([np.mean(found[classes == name] == name) for name in names])
    return float((len(names) * recall - 1) / (len(names) - 1))
