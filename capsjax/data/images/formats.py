"""The size, channels and values that a network reads, and how a source's are chosen."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

import numpy as np

from capsjax.config.schema import Interpolation, Resize, Values
from capsjax.data.images.portable import OTHER_PILLOW
from capsjax.errors import CapsjaxError, unknown

DEFAULT_SIDE = 64
MODEST_SIDE = 96


class NotPixels(CapsjaxError):
    """Data that can be read only as raw values."""

    def __init__(self, reason: str, mend: str = "") -> None:
        super().__init__(f"{reason}. {f'{mend}, or set' if mend else 'Set'} data.values=raw.")
        self.reason = reason


@dataclass(frozen=True)
class PictureFormat:
    """The shape of a dataset's images, and the rules that bring others to it.

    "crop" keeps the proportions: it scales, with antialiasing, until the picture covers the
    shape, and keeps the centre. "pad" scales until it fits, and adds borders. "stretch" scales
    each axis by itself; on pixels its bilinear form has no antialiasing, as in OpenCV.
    "pixels" are 8-bit grey or colour. "raw" values have any channels, and are kept as float32.
    """

    height: int
    width: int
    channels: int
    resize: Resize = "crop"
    interpolation: Interpolation = "bilinear"
    values: Values = "pixels"

    def __post_init__(self) -> None:
        for what, given, kind in (
            ("resize rule", self.resize, Resize),
            ("interpolation", self.interpolation.removesuffix(OTHER_PILLOW), Interpolation),
            ("values", self.values, Values),
        ):
            if given not in get_args(kind):
                raise unknown(what, given, get_args(kind))
        if min(self.shape) < 1 or not (self.is_raw or self.channels in (1, 3)):
            raise CapsjaxError(f"Pictures need pixels and 1 or 3 channels, not shape {self.shape}.")

    @property
    def shape(self) -> tuple[int, int, int]:
        return (self.height, self.width, self.channels)

    @property
    def is_raw(self) -> bool:
        return self.values == "raw"

    @property
    def is_signal(self) -> bool:
        return self.is_raw and self.height == 1

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32 if self.is_raw else np.uint8)


class Resizing(NamedTuple):
    """What a config says of the format. The source settles the rest."""

    size: tuple[int, int] | None = None
    interpolation: Interpolation = "bilinear"
    resize: Resize | None = None
    values: Values | None = None  # pixels, with a warning where that loses much
    is_guess: bool = False  # that the values are raw

    @property
    def is_raw(self) -> bool:
        return self.values == "raw"

    def applied_to(self, own: PictureFormat) -> PictureFormat:
        height, width = self.size or (own.height, own.width)
        return replace(
            own,
            height=1 if own.is_signal and height == width else height,  # one number is a length
            width=width,
            interpolation=self.interpolation,
            resize=self.resize or own.resize,
            values=self.values or own.values,
        )


FormatRequest = PictureFormat | Resizing


def check_crop(side: int | None, height: int, width: int) -> None:
    if side and side > (width if height == 1 else min(height, width)):
        raise CapsjaxError(
            f"data.crop_size is {side}, but the images are {height}x{width}. "
            "Lower it, or raise data.image_size."
        )


def choose_format(wanted: FormatRequest, shapes: Iterable[tuple[int, ...]]) -> PictureFormat:
    """The format for pictures of these shapes, of which it reads as few as settle the matter."""
    if isinstance(wanted, PictureFormat):
        return wanted
    if wanted.is_raw:
        return wanted.applied_to(_raw_format(list(shapes)))
    sizes, channels = set(), 1
    for height, width, depth in shapes:
        sizes.add((height, width) if max(height, width) <= MODEST_SIDE else None)
        channels = 3 if depth >= 3 else channels
        if channels == 3 and (wanted.size or len(sizes) > 1 or None in sizes):
            break
    common = sizes.pop() if len(sizes) == 1 else None
    height, width = common or (DEFAULT_SIDE, DEFAULT_SIDE)
    return wanted.applied_to(PictureFormat(height, width, channels))


def _raw_format(shapes: list[tuple[int, ...]]) -> PictureFormat:
    heights, widths, depths = zip(*shapes or [(1, 1, 1)], strict=True)
    if set(heights) == {1}:
        sides = (1, statistics.median_high(widths))
    elif len({*zip(heights, widths, strict=True)}) == 1 and max(shapes[0][:2]) <= MODEST_SIDE:
        sides = (heights[0], widths[0])
    else:
        sides = (DEFAULT_SIDE, DEFAULT_SIDE)
    return PictureFormat(*sides, statistics.mode(depths), values="raw")
