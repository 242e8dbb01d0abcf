"""From a picture's values, of any type, to a format's: 8-bit pixels, or raw float32."""

import numpy as np
from PIL import Image

from capsjax.data.images.formats import NotPixels, PictureFormat
from capsjax.data.images.resizing import resized
from capsjax.data.images.stacks import Picture
from capsjax.errors import CapsjaxError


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
                raise NotPixels(
                    f"{what} has 16-bit values no higher than {high}, which is black",
                    "Use 8 bits or the range 0 to 65535",
                )
            return np.rint(values / np.float32(257)).astype(np.uint8)
        if low < 0 or high > 255:
            raise NotPixels(f"{what} has integers from {low} to {high}", "Scale them to 0 to 255")
        return values.astype(np.uint8)
    values = values.astype(np.float32, copy=False)
    low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise CapsjaxError(f"{what} has NaN or infinite pixels. Mend or remove them.")
    if low < -1e-3 or high > 1 + 1e-3:
        mend = "Divide by 255" if low >= 0 else "Undo any standardising"
        raise NotPixels(f"{what} has floats from {low:.4g} to {high:.4g}, outside 0 to 1", mend)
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
    return np.asarray(resized(image, picture_format)).reshape(height, width, channels)


def to_floats(values: np.ndarray, what: str) -> np.ndarray:
    """Raw values of any real type as float32."""
    if values.dtype.kind not in "biuf":
        mend = " Give the real and imaginary parts as two channels." * (values.dtype.kind == "c")
        raise CapsjaxError(f"{what} must hold real numbers, not {values.dtype}.{mend}")
    with np.errstate(over="ignore"):
        values = values.astype(np.float32, copy=False)
    if not np.isfinite(values).all():
        raise CapsjaxError(f"{what} has NaN or infinite values. Mend or remove them.")
    return values


def conform_raw(values: np.ndarray, picture_format: PictureFormat, what: str) -> Picture:
    """Raw values [height, width, channels] in the format. Each channel is resized by itself."""
    if values.shape[2] != picture_format.channels:
        raise CapsjaxError(
            f"{what} has {values.shape[2]} channels, where the data has {picture_format.channels}, "
            f"in examples of shape {picture_format.shape}."
        )
    values = to_floats(values, what)
    if values.shape == picture_format.shape:
        return values
    planes = np.ascontiguousarray(np.moveaxis(values, 2, 0))
    # 0 may lie far outside a sensor's range, so a border gets its channel's mean.
    bands = (resized(Image.fromarray(x), picture_format, float(x.mean())) for x in planes)
    return np.stack([np.asarray(band, np.float32) for band in bands], -1)
