"""The size, channels and values that a network reads, and how a source's are chosen."""

import math
import statistics
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple, get_args

import numpy as np

from capsjax.config.schema import Interpolation, Resize, Values, has_volume_axes
from capsjax.data.images.portable import OTHER_PILLOW
from capsjax.errors import CapsjaxError, unknown

DEFAULT_SIDE = 64
_LENGTH_MARGIN = 1.05
_MODEST_SIDE = 96  # files of one size keep it up to here


@dataclass(frozen=True)
class PictureFormat:
    """The shape of a dataset's images, and the rules that convert other images to it.

    `resize`: "crop" scales an image to cover the shape and keeps the centre, "pad" scales it to fit
    and adds borders, and "stretch" scales each axis separately. `values`: "pixels" are 8-bit grey
    or colour, and "raw" values are float32 with any channels. `axes` is as in `data.axes`. With
    `drafts`, a large JPEG is decoded at reduced size, which is much faster. `is_8_bit` says that
    training had 8-bit images, so 16-bit input must use its type's range. A signal must have from
    `shortest` to `longest` samples, unless those are 0. `numbers` is "integer" or "float" if the
    training files had such raw values, so that narrower types are refused. With `refuses_pages`, a
    TIFF of several pages is refused, where otherwise its first page is read.
    """

    height: int
    width: int
    channels: int
    resize: Resize = "crop"
    interpolation: Interpolation = "bilinear"
    values: Values = "pixels"
    axes: str = ""
    drafts: bool = True
    is_8_bit: bool = field(default=False, compare=False)
    shortest: int = 0
    longest: int = 0
    numbers: str = field(default="", compare=False)
    refuses_pages: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        for what, given, kind in (
            ("resize rule", self.resize, Resize),
            ("interpolation", self.interpolation.removesuffix(OTHER_PILLOW), Interpolation),
            ("values", self.values, Values),
        ):
            if given not in get_args(kind):
                raise unknown(what, given, get_args(kind))
        if min(self.shape) < 1 or not (self.is_raw or self.channels in (1, 3)):
            raise CapsjaxError(f"Images need pixels and 1 or 3 channels, not shape {self.shape}.")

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
    def is_volume(self) -> bool:
        """Whether the channels are the slices of a volume, and so measure one quantity."""
        return has_volume_axes(self.axes)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32 if self.is_raw else np.uint8)

    @property
    def unchecked(self) -> "PictureFormat":
        """The same conversion, which refuses no input for being unlike the training data."""
        return replace(self, is_8_bit=False, shortest=0, longest=0, numbers="", refuses_pages=False)

    def applied_to(self, own: "PictureFormat") -> "PictureFormat":
        """Returns `self`: unlike a `Resizing`, a full format takes nothing from the source."""
        return self


class Resizing(NamedTuple):
    """The parts of a format that a config sets. The source decides the rest."""

    size: tuple[int, int] | None = None
    interpolation: Interpolation = "bilinear"
    resize: Resize | None = None
    values: Values | None = None
    axes: str = ""

    def applied_to(self, own: PictureFormat) -> PictureFormat:
        height, width = self.size or (own.height, own.width)
        return replace(
            own,
            height=1 if own.is_signal and height == width else height,  # one number is a length
            width=width,
            interpolation=own.interpolation
            if self.interpolation == "bilinear"
            else self.interpolation,
            resize=self.resize or own.resize,
            values=self.values or own.values,
            axes=self.axes,
        )


FormatRequest = PictureFormat | Resizing


class Form(NamedTuple):
    """An example's shape and value type, before it is converted to a format."""

    height: int
    width: int
    channels: int
    numbers: str  # "8-bit", "integer" or "float"
    is_pixels: bool  # whether 8-bit grey or colour represents it without loss
    # whether it would be pixels if its last channel were read as alpha
    is_translucent: bool = False
    is_paged: bool = False  # whether it would be pixels if its pages were read as colours


def choose_format(wanted: FormatRequest, forms: Counter[Form], *, are_files: bool) -> PictureFormat:
    """The format for examples of these forms. Arrays of one size keep it, however large."""
    is_raw = wanted.values == "raw"
    sizes, (height, width) = {form[:2] for form in forms}, (DEFAULT_SIDE, DEFAULT_SIDE)
    if is_raw and {form.height for form in forms} == {1}:
        height, width = 1, statistics.median_high(form.width for form in forms.elements())
    elif len(sizes) == 1 and not (are_files and max(min(sizes)) > _MODEST_SIDE):
        height, width = sizes.pop()
    if is_raw:
        channels = statistics.mode([form.channels for form in forms.elements()] or [1])
    else:
        channels = 1 if {form.channels for form in forms} <= {1, 2} and forms else 3
    own = PictureFormat(height, width, channels, "pad", values="raw" if is_raw else "pixels")
    own = replace(own, is_8_bit=any(x.numbers == "8-bit" or x.is_pixels for x in forms))
    to = wanted.applied_to(own)
    misfits = [abs(math.log(x.width / x.height * to.height / to.width)) for x in forms.elements()]
    if to.is_signal and isinstance(wanted, Resizing) and not wanted.resize and forms:
        # Stretching changes frequencies, so only lengths near the training signals' are accepted.
        shortest, longest = min(x.width for x in forms), max(x.width for x in forms)
        margin = max(_LENGTH_MARGIN, (longest / shortest) ** 2)
        own = replace(own, shortest=math.ceil(shortest / margin), longest=int(longest * margin))
    # padding would be most of it
    if to.is_signal or statistics.median(misfits or [0]) > math.log(2):
        return wanted.applied_to(replace(own, resize="stretch"))
    return to


def check_crop(side: int | None, height: int, width: int) -> None:
    if side and side > (width if height == 1 else min(height, width)):
        raise CapsjaxError(
            f"data.crop_size is {side}, but the images are {height}x{width}. "
            "Lower it, or raise data.image_size."
        )
