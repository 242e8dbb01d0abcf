"""A picture at a format's height and width."""

from dataclasses import replace

import numpy as np
from PIL import Image

from capsjax.data.images.formats import IS_PILLOW_13, OTHER_PILLOW, PictureFormat

_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "lanczos": Image.Resampling.LANCZOS}


def resized(image: Image.Image, to: PictureFormat, border: float = 0) -> Image.Image:
    if image.size == (to.width, to.height):
        return image
    if to.resize == "crop":
        return _scaled(image, _central_box(image, to.height, to.width), to)
    if to.resize == "pad":
        scale = min(to.width / image.width, to.height / image.height)
        width, height = (max(1, round(scale * side)) for side in image.size)
        fitted = _scaled(image, (0, 0, *image.size), replace(to, height=height, width=width))
        padded = Image.new(image.mode, (to.width, to.height), border)
        padded.paste(fitted, ((to.width - width) // 2, (to.height - height) // 2))
        return padded
    if to.interpolation.startswith("bilinear") and not to.is_raw:
        stretched = _stretch(np.atleast_3d(np.asarray(image)), to.height, to.width)
        return Image.fromarray(stretched[..., 0] if to.channels == 1 else stretched)
    return _scaled(image, (0, 0, *image.size), to)


def cropped_share(height: int, width: int, to: PictureFormat) -> float:
    """How much of a picture of that size is cut off."""
    ratio = (height * to.width) / (width * to.height)
    return 1 - min(ratio, 1 / ratio) if to.resize == "crop" else 0


def _scaled(image: Image.Image, box: tuple[float, ...], to: PictureFormat) -> Image.Image:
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


def _stretch(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    for size in (height, width):
        last = len(pixels) - 1
        centres = np.clip((np.arange(size) + 0.5) * len(pixels) / size - 0.5, 0, last)
        below = centres.astype(int)
        weight = (centres - below)[:, None, None]
        blend = pixels[below] * (1 - weight) + pixels[np.minimum(below + 1, last)] * weight
        pixels = blend.swapaxes(0, 1)
    return (pixels + 0.5).astype(np.uint8)
