"""The size and channels that a network reads, and how any picture is brought to them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from capsjax.config.schema import Interpolation
from capsjax.data.images.stacks import Picture
from capsjax.errors import CapsjaxError, unknown

DEFAULT_SIDE = 64
MODEST_SIDE = 96

IS_PILLOW_13 = int(Image.__version__.split(".")[0]) >= 13
# After an interpolation's name, this asks for the pixels of a Pillow on the other side of 13.
OTHER_PILLOW = ", as the other Pillow"

_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "lanczos": Image.Resampling.LANCZOS}


@dataclass(frozen=True)
class PictureFormat:
    """The shape of a dataset's images, and the rule that resizes others to it.

    "crop" keeps the proportions: it scales, with antialiasing, until the picture covers the
    shape, and keeps the centre. "stretch" scales each axis by itself; its bilinear form has no
    antialiasing, like OpenCV's `resize`.
    """

    height: int
    width: int
    channels: int
    resize: Literal["crop", "stretch"] = "crop"
    interpolation: Interpolation = "bilinear"

    def __post_init__(self) -> None:
        if self.resize not in ("crop", "stretch"):
            raise unknown("resize rule", self.resize, ("crop", "stretch"))
        if self.interpolation.removesuffix(OTHER_PILLOW) not in _FILTERS:
            raise unknown("interpolation", self.interpolation, _FILTERS)
        if self.channels not in (1, 3) or min(self.height, self.width) < 1:
            raise CapsjaxError(f"Pictures need pixels and 1 or 3 channels, not shape {self.shape}.")

    @property
    def shape(self) -> tuple[int, int, int]:
        return (self.height, self.width, self.channels)


class Resizing(NamedTuple):
    """What a config says of the format. The source settles the rest."""

    size: tuple[int, int] | None = None
    interpolation: Interpolation = "bilinear"

    def applied_to(self, own: PictureFormat) -> PictureFormat:
        height, width = self.size or (own.height, own.width)
        return replace(own, height=height, width=width, interpolation=self.interpolation)


FormatRequest = PictureFormat | Resizing


def check_crop(side: int | None, height: int, width: int) -> None:
    if side and side > min(height, width):
        raise CapsjaxError(
            f"data.crop_size is {side}, but the images are {height}x{width}. "
            "Lower it, or raise data.image_size."
        )


def choose_format(wanted: FormatRequest, shapes: Iterable[tuple[int, ...]]) -> PictureFormat:
    """The format for pictures of these shapes, of which it reads as few as settle the matter."""
    if isinstance(wanted, PictureFormat):
        return wanted
    sizes, channels = set(), 1
    for height, width, depth in shapes:
        sizes.add((height, width) if max(height, width) <= MODEST_SIDE else None)
        channels = 3 if depth >= 3 else channels
        if channels == 3 and (wanted.size or len(sizes) > 1 or None in sizes):
            break
    common = sizes.pop() if len(sizes) == 1 else None
    height, width = common or (DEFAULT_SIDE, DEFAULT_SIDE)
    return wanted.applied_to(PictureFormat(height, width, channels))


def to_bytes(values: np.ndarray, what: str) -> np.ndarray:
    """Pixel values of any type as uint8. Raises where their scale is unclear."""
    if values.dtype == np.uint8 or values.size == 0:
        return values.astype(np.uint8, copy=False)
    if values.dtype.kind in "OSUMmc":
        raise CapsjaxError(f"{what} must hold pixel values, not {values.dtype}.")
    if values.dtype.kind in "iu":
        low, high = int(values.min()), int(values.max())
        if values.dtype.kind == "u" and values.dtype.itemsize == 2:
            if 1 < high <= 255:
                raise CapsjaxError(
                    f"{what} has 16-bit values no higher than {high}, which is black. "
                    "Use 8 bits, or the range 0 to 65535."
                )
            return np.rint(values / np.float32(257)).astype(np.uint8)
        if low < 0 or high > 255:
            raise CapsjaxError(f"{what} has integers from {low} to {high}. Scale them to 0 to 255.")
        return values.astype(np.uint8)
    values = values.astype(np.float32, copy=False)
    low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise CapsjaxError(f"{what} has NaN or infinite pixels. Mend or remove them.")
    if low < -1e-3 or high > 1 + 1e-3:
        mend = "Divide by 255, or use uint8" if low >= 0 else "Undo any standardising"
        raise CapsjaxError(
            f"{what} has floats from {low:.4g} to {high:.4g}, but they must lie in 0 to 1. {mend}."
        )
    return np.rint(values * 255).astype(np.uint8)


def conform(image: Image.Image, picture_format: PictureFormat) -> Picture:
    """An upright Pillow image of any mode, in the format. What is transparent becomes white."""
    if image.mode[0] in "IF":  # Pillow would clip these instead of scaling them
        values = np.asarray(image)
        if image.mode == "I" and values.min() >= 0 and 255 < values.max() < 2**16:
            values = values.astype(np.uint16)  # 16-bit PGM files open as 32-bit
        image = Image.fromarray(to_bytes(values, "The picture"))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode not in ("L", "RGB"):
        image = image.convert("RGB")

    height, width, channels = picture_format.shape
    mode = "L" if channels == 1 else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    if image.size != (width, height):
        stretches = picture_format.resize == "stretch"
        if stretches and picture_format.interpolation.startswith("bilinear"):
            return _stretch(np.atleast_3d(np.asarray(image)), height, width)
        box = (0, 0, *image.size) if stretches else _central_box(image, height, width)
        image = _resized(image, box, picture_format)
    return np.asarray(image).reshape(height, width, channels)


def _resized(image: Image.Image, box: tuple[float, ...], to: PictureFormat) -> Image.Image:
    """Pillow's `resize`, or on request that of the Pillow with which a run may have been trained.

    Pillow rounds and clips after each axis. Up to 12 it takes the width first. From 13 on it takes
    the height first if that shrinks far more, which changes a tall picture's pixels slightly.
    """
    left, top, right, bottom = box
    name, as_other, _ = to.interpolation.partition(OTHER_PILLOW)
    resample = _FILTERS[name]
    if not as_other or image.height - to.height <= max(0, 2 * (image.width - to.width)):
        return image.resize((to.width, to.height), resample, (left, top, right, bottom))
    if IS_PILLOW_13:
        image = image.resize((to.width, image.height), resample, (left, 0, right, image.height))
        return image.resize((to.width, to.height), resample, (0, top, to.width, bottom))
    image = image.resize((image.width, to.height), resample, (0, top, image.width, bottom))
    return image.resize((to.width, to.height), resample, (left, 0, right, to.height))


def _central_box(image: Image.Image, height: int, width: int) -> tuple[float, float, float, float]:
    """The largest box of these proportions."""
    scale = min(image.width / width, image.height / height)
    left = max(0.0, (image.width - scale * width) / 2)
    top = max(0.0, (image.height - scale * height) / 2)
    return (left, top, image.width - left, image.height - top)


def _stretch(pixels: np.ndarray, height: int, width: int) -> Picture:
    for size in (height, width):
        last = len(pixels) - 1
        centres = np.clip((np.arange(size) + 0.5) * len(pixels) / size - 0.5, 0, last)
        below = centres.astype(int)
        weight = (centres - below)[:, None, None]
        blend = pixels[below] * (1 - weight) + pixels[np.minimum(below + 1, last)] * weight
        pixels = blend.swapaxes(0, 1)
    return (pixels + 0.5).astype(np.uint8)
