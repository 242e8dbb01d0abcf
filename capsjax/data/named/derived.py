"""Benchmarks that are made from a published dataset's images."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8

from capsjax.data.dataset import Split
from capsjax.data.labels import as_rows

Canvases = UInt8[np.ndarray, "count side side 1"]

# how many images each digit is the first digit of
_PARTNERS = {"train": 10, "validation": 4, "test": 4}
_VALIDATION_DIGITS = 5000


class Derived(NamedTuple):
    """`derive` makes new splits from those of the dataset `base`. The new images have `side`."""

    base: str
    derive: Callable[[dict[str, Split]], Iterator[tuple[str, Split]]]
    side: int | None = None  # None leaves the images as they are


def _digits(splits: dict[str, Split]) -> Iterator[tuple[str, Split, np.random.RandomState]]:
    """Yields each split with its own generator. Validation is held out before digits are reused."""
    train, rows = splits["train"], np.arange(len(splits["train"]))
    held = min(_VALIDATION_DIGITS, len(rows) // 4)
    parts = {"train": train.take(rows[held:]), "validation": train.take(rows[:held])}
    for seed, (name, split) in enumerate((parts | {"test": splits["test"]}).items()):
        yield name, split, np.random.RandomState(seed)  # stable across NumPy versions


def _placed(digits: Canvases, shift: int, random: np.random.RandomState) -> Canvases:
    """Each digit at random on a black canvas, within `shift` pixels of its centre."""
    side = digits.shape[1]
    canvases = np.zeros((len(digits), side + 2 * shift, side + 2 * shift, 1), np.uint8)
    corners = random.randint(0, 2 * shift + 1, (len(digits), 2)).tolist()
    for canvas, digit, (top, left) in zip(canvases, digits, corners, strict=True):
        canvas[top : top + side, left : left + side] = digit
    return canvases


def _overlapping(splits: dict[str, Split]) -> Iterator[tuple[str, Split]]:
    """MultiMNIST (Sabour et al. 2017, section 6.1): the clipped sum of two different digits."""
    for name, split, random in _digits(splits):
        digits, labels = split.images[:], split.labels
        first = np.tile(np.arange(len(split)), _PARTNERS[name])
        second = np.empty_like(first)
        for label in np.unique(labels):
            are_these = labels[first] == label
            second[are_these] = random.choice(np.flatnonzero(labels != label), are_these.sum())
        under, over = (_placed(digits[rows], 4, random) for rows in (first, second))
        under += np.minimum(over, 255 - under)
        yield name, Split(under, as_rows(labels[first], 10) + as_rows(labels[second], 10))


def _shifted(splits: dict[str, Split]) -> Iterator[tuple[str, Split]]:
    """What the affNIST protocol trains on (Sabour et al. 2017, section 5.2)."""
    for name, split, random in _digits(splits):
        yield name, Split(_placed(split.images[:], 6, random), split.labels)


def _familiar(angle: str, degrees: tuple[int, ...]) -> Derived:
    """smallNORB, trained on a third of the views (Hinton et al. 2018, section 5.1)."""

    def derive(splits: dict[str, Split]) -> Iterator[tuple[str, Split]]:
        train = splits["train"]
        yield "train", train.take(np.flatnonzero(np.isin(train.attributes[angle], degrees)))
        yield "test", splits["test"]

    return Derived("smallnorb", derive)


DERIVED = {
    "multi_mnist": Derived("mnist", _overlapping, 36),
    "shifted_mnist": Derived("mnist", _shifted, 40),
    "smallnorb_azimuths": _familiar("azimuth", (300, 320, 340, 0, 20, 40)),
    "smallnorb_elevations": _familiar("elevation", (30, 35, 40)),
}
