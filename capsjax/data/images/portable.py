"""Brings images to a capsjax network's input, with NumPy and Pillow alone.

capsjax reads its own data with this file, and each export writes a copy of it beside the model.
So it must import nothing of capsjax's. To serve a model, call `prepare`.
"""

import functools
import io
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

File = str | Path | bytes
Format = Any  # with a height, width, channels, resize, interpolation and values

MAX_PIXELS = 150_000_000
IS_PILLOW_13 = int(Image.__version__.split(".")[0]) >= 13
# After an interpolation's name, this asks for the pixels of a Pillow on the other side of 13.
OTHER_PILLOW = ", as the other Pillow"

# Only these are opened, whatever a file is called: some others, such as EPS, run a program.
_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "GIF", "TIFF", "WEBP", "JPEG2000", "AVIF", "HEIF")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "lanczos": Image.Resampling.LANCZOS}
_NPY, _PNG, _TIFF = b"\x93NUMPY", b"\x89PNG", (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


class BadValues(ValueError):
    """Values that the network cannot take."""


class OnlyRaw(BadValues):
    """Values that are no pixels. The arguments are the reason and its mend."""

    def __str__(self) -> str:
        return "{}. {}.".format(*self.args)


def prepare(images: Iterable[Any], about: Mapping[str, Any]) -> np.ndarray:
    """The model's input [batch, height, width, channels]. Bad input raises a ValueError or OSError.

    Args:
        images: each a path, a file's bytes, a Pillow image, or an array with its channels last.
        about: the content of the export's JSON file.
    """
    to = SimpleNamespace(**about)
    images = [images] if isinstance(images, File | Image.Image) else images
    read = _as_raw if to.values == "raw" else _as_pixels
    batch = np.stack([read(os.fspath(x) if isinstance(x, os.PathLike) else x, to) for x in images])
    if scale := about.get("scale"):
        check_scale(scale_faults(batch, **scale), scale["low"], scale["high"])
    return batch


def _as_pixels(image: Any, to: Format) -> np.ndarray:
    if isinstance(image, File):
        with opened(image) as file:
            return conform(upright(drafted(file, to)), to)
    if isinstance(image, Image.Image):
        return conform(upright(image), to)
    values = np.atleast_3d(image)
    if np.ndim(image) not in (2, 3) or values.shape[2] not in (1, 3, 4):
        raise BadValues(f"An image has the shape {np.shape(image)}, not (height, width, channels).")
    return conform_array(to_bytes(values, "The array"), to)


def _as_raw(image: Any, to: Format) -> np.ndarray:
    if isinstance(image, File):
        return conform_raw(along_signal(raw_values(image), to), to, "The file")
    values = values_of(image) if isinstance(image, Image.Image) else np.asarray(image)
    return conform_raw(along_signal(np.atleast_3d(values), to), to, "The array")


# Files


@functools.cache
def _formats() -> tuple[str, ...]:
    with suppress(ImportError):  # only HEIC files need it
        import pi_heif

        if (
            "HEIF" not in Image.OPEN
        ):  # the caller may have registered pillow-heif, which also writes
            pi_heif.register_heif_opener()
    Image.init()
    # Pillow logs each TIFF of many bands as an error, which Python would print.
    logging.getLogger("PIL.TiffImagePlugin").addHandler(logging.NullHandler())
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def opened(file: File) -> ImageFile.ImageFile:
    image = Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=_formats())
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise Image.DecompressionBombError
    return image


def orientation(image: Image.Image) -> int | None:
    """None where the EXIF data cannot be read."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # Pillow raises many kinds
        return None


def upright(image: Image.Image) -> Image.Image:
    """As its EXIF orientation says. Unlike `exif_transpose`, it survives a mistyped tag."""
    image.load()  # TIFF turns itself here
    turn = _TURNS.get(orientation(image) or 1)
    return image if turn is None else image.transpose(turn)


def values_of(image: Image.Image) -> np.ndarray:
    """An image's raw values [height, width, channels]. A palette stands for its colours."""
    image = upright(image)
    return np.atleast_3d(np.asarray(image.convert("RGB") if image.mode in ("P", "PA") else image))


def drafted(image: ImageFile.ImageFile, to: Format) -> ImageFile.ImageFile:
    """A large JPEG decodes much faster at a part of its size. The margin hides the change."""
    if to.resize == "crop":
        side = 4 * max(to.height, to.width)
        image.draft(None, (side, side))
    return image


def raw_values(file: File) -> np.ndarray:
    if (values := read_stored(file)) is not None:
        return values
    with opened(file) as image:
        return values_of(image)


def signature(file: File) -> bytes:
    with _stream(file) as content:
        return content.read(8)


def is_png(file: File) -> bool:
    return signature(file).startswith(_PNG)


def _stream(file: File) -> BinaryIO:
    return io.BytesIO(file) if isinstance(file, bytes) else Path(file).open("rb")


def read_stored(file: File) -> np.ndarray | None:
    """[height, width, channels] of an .npy, TIFF or PNG file as stored, and None for others."""
    start = signature(file)
    with _stream(file) as content:
        if start.startswith(_NPY):
            return _channels_last(np.load(content, allow_pickle=False))
        try:
            if start.startswith(_TIFF):
                return _tiff(content)
            return _png(content.read()) if start.startswith(_PNG) else None
        except ImportError:  # where a model is served
            return _stored_by_pillow(file)


def _png(content: bytes) -> np.ndarray:
    import imagecodecs

    _check_size(int.from_bytes(content[16:20], "big") * int.from_bytes(content[20:24], "big"))
    return np.atleast_3d(imagecodecs.png_decode(content))


def _tiff(file: Any) -> np.ndarray:
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        first = tiff.series[0]
        _check_size(first.size // 4)
        # Bands that were written one by one are a series each. A thumbnail has another shape.
        same = [each.asarray() for each in tiff.series if each.shape == first.shape]
        if first.axes == "QYX" and first.kind == "shaped":  # an array, with its axes as they came
            return np.concatenate([_channels_last(each) for each in same], -1)
        sides = [first.axes.index(axis) + 1 for axis in "YX"]
    bands = np.moveaxis(np.stack(same), sides, (0, 1))
    return bands.reshape(*bands.shape[:2], -1)


def _stored_by_pillow(file: File) -> np.ndarray:
    """What `_png` and `_tiff` give, for the files whose every value Pillow can reach."""
    with suppress(UnidentifiedImageError), opened(file) as image:
        if image.format == "PNG":
            return _png_by_pillow(image, file)
        tags: Any = image.tag_v2  # pyright: ignore[reportAttributeAccessIssue]
        bits, kind = tags.get(258, (1,)), tags.get(339, (1,))[0]
        is_plain = (
            getattr(image, "n_frames", 1) == 1
            and len(bits) in (1, len(image.getbands()))
            and tags.get(262) in (1, 2, 3, 5)  # which Pillow neither inverts nor converts
            and tags.get(338, (2,)) == (2,)  # nor divides by an opacity
            and (kind, bits[0]) in ((1, 8), (1, 16), (2, 16), (2, 32), (3, 32))
            and (tags.get(284, 1) == 1 or bits[0] == 8)
        )
        if is_plain:
            turn = {6: 8, 8: 6}.get(turn := tags.get(274, 1), turn)  # Pillow turns it as it loads
            turned = (lambda x: x.transpose(_TURNS[turn])) if turn in _TURNS else (lambda x: x)
            return _every_bit(image, file, lambda x: np.atleast_3d(turned(x)))
    raise BadValues(
        "Pillow cannot read every value of this file: pip install tifffile imagecodecs."
    )


def _png_by_pillow(image: ImageFile.ImageFile, file: File) -> np.ndarray:
    clear, coding = image.info.get("transparency"), str(image.tile[0].args)
    if image.mode == "P":
        return np.asarray(image.convert("RGB" if clear is None else "RGBA"))
    if coding == "LA;16B":  # whose four bytes Pillow can take for colours
        image.tile = [x._replace(args="RGBA") for x in image.tile]
        return np.asarray(image).view(">u2")
    values = _every_bit(image.convert("L") if image.mode == "1" else image, file, np.atleast_3d)
    if clear is None:
        return values
    clear = np.multiply(clear, {"L;2": 85, "L;4": 17}.get(coding, 1))
    opacity = (values != clear).any(-1, keepdims=True) * np.iinfo(values.dtype).max
    return np.concatenate([values, opacity], -1)


def _every_bit(image: Any, file: File, as_array: Callable[[Any], np.ndarray]) -> np.ndarray:
    """Of 16-bit colour Pillow keeps the high bytes. Told the other byte order, it keeps the low."""
    if len(image.getbands()) == 1 or ";16" not in str(image.tile):
        return as_array(image)

    def swapped(coding: Any) -> Any:
        if isinstance(coding, tuple):
            return (swapped(coding[0]), *coding[1:])
        is_big = coding.endswith("B") or (coding.endswith("N") and not np.little_endian)
        return coding[:-1] + ("L" if is_big else "B")

    with opened(file) as low:
        low.tile = [x._replace(args=swapped(x.args)) for x in low.tile]
        return as_array(image).astype(np.uint16) << 8 | as_array(low)


def _channels_last(values: np.ndarray) -> np.ndarray:
    if not 1 <= values.ndim <= 3 or not values.size:
        raise BadValues(f"its shape is {values.shape}, and one picture has one to three axes")
    if values.ndim < 3:
        return np.atleast_2d(values)[..., None]
    first, second, third = values.shape
    # Equal axes are a square picture's sides. Failing that, a few bands lead only if clearly
    # fewest.
    leads = first != second and (second == third or 1 < first <= min(16, second / 1.5, third / 1.5))
    return np.moveaxis(values, 0, 2) if leads else values


def _check_size(pixels: int) -> None:
    if pixels > MAX_PIXELS:
        raise Image.DecompressionBombError


# Values


def to_bytes(values: np.ndarray, what: str) -> np.ndarray:
    """Pixel values of any type as uint8. Raises where their scale is unclear."""
    if values.dtype == np.uint8 or values.size == 0:
        return values.astype(np.uint8, copy=False)
    if values.dtype.kind in "OSUMmc":
        raise BadValues(f"{what} must hold pixel values, not {values.dtype}.")
    if values.dtype.kind in "iu":
        low, high = int(values.min()), int(values.max())
        if values.dtype.kind == "u" and values.dtype.itemsize == 2:
            if 1 < high <= 255:
                raise OnlyRaw(
                    f"{what} has 16-bit values no higher than {high}, which is black",
                    "Use 8 bits or the range 0 to 65535",
                )
            return np.rint(values / np.float32(257)).astype(np.uint8)
        if low < 0 or high > 255:
            raise OnlyRaw(f"{what} has integers from {low} to {high}", "Scale them to 0 to 255")
        return values.astype(np.uint8)
    values = values.astype(np.float32, copy=False)
    low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise BadValues(f"{what} has NaN or infinite pixels. Mend or remove them.")
    if low < -1e-3 or high > 1 + 1e-3:
        mend = "Divide by 255" if low >= 0 else "Undo any standardising"
        raise OnlyRaw(f"{what} has floats from {low:.4g} to {high:.4g}, outside 0 to 1", mend)
    return np.rint(values * 255).astype(np.uint8)


def conform(image: Image.Image, to: Format) -> np.ndarray:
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

    mode = "L" if to.channels == 1 else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    return np.asarray(resized(image, to)).reshape(_shape(to))


def conform_array(pixels: np.ndarray, to: Format) -> np.ndarray:
    """uint8 [height, width, channels] in the format."""
    return conform(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), to)


def to_floats(values: np.ndarray, what: str) -> np.ndarray:
    """Raw values of any real type as float32."""
    if values.dtype.kind not in "biuf":
        mend = " Give the real and imaginary parts as two channels." * (values.dtype.kind == "c")
        raise BadValues(f"{what} must hold real numbers, not {values.dtype}.{mend}")
    with np.errstate(over="ignore"):
        values = values.astype(np.float32, copy=False)
    if not np.isfinite(values).all():
        raise BadValues(f"{what} has NaN or infinite values. Mend or remove them.")
    return values


def conform_raw(values: np.ndarray, to: Format, what: str) -> np.ndarray:
    """Raw values [height, width, channels] in the format. Each channel is resized by itself."""
    if values.shape[2] != to.channels:
        raise BadValues(
            f"{what} has {values.shape[2]} channels, where the data has {to.channels}, "
            f"in examples of shape {_shape(to)}."
        )
    values = to_floats(values, what)
    if values.shape == _shape(to):
        return values
    planes = np.ascontiguousarray(np.moveaxis(values, 2, 0))
    # 0 may lie far outside a sensor's range, so a border gets its channel's mean.
    bands = (resized(Image.fromarray(x), to, float(x.mean())) for x in planes)
    return np.stack([np.asarray(band, np.float32) for band in bands], -1)


def along_signal(values: np.ndarray, to: Format) -> np.ndarray:
    """For a format of signals, [length, channels, 1] becomes [1, length, channels]."""
    is_signal = to.height == 1 and values.shape[1:] == (to.channels, 1)
    return values[None, :, :, 0] if is_signal else values


def _shape(to: Format) -> tuple[int, int, int]:
    return (to.height, to.width, to.channels)


# Sizes


def resized(image: Image.Image, to: Format, border: float = 0) -> Image.Image:
    if image.size == (to.width, to.height):
        return image
    if to.resize == "crop":
        return _scaled(image, _central_box(image, to.height, to.width), to)
    if to.resize == "pad":
        scale = min(to.width / image.width, to.height / image.height)
        width, height = (max(1, round(scale * side)) for side in image.size)
        size = SimpleNamespace(height=height, width=width, interpolation=to.interpolation)
        fitted = _scaled(image, (0, 0, *image.size), size)
        padded = Image.new(image.mode, (to.width, to.height), border)
        padded.paste(fitted, ((to.width - width) // 2, (to.height - height) // 2))
        return padded
    if to.interpolation.startswith("bilinear") and to.values != "raw":
        stretched = _stretch(np.atleast_3d(np.asarray(image)), to.height, to.width)
        return Image.fromarray(stretched[..., 0] if to.channels == 1 else stretched)
    return _scaled(image, (0, 0, *image.size), to)


def _scaled(image: Image.Image, box: tuple[float, ...], to: Format) -> Image.Image:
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


# Scale

_BLANK, _FINE, _FAINT, _OUTSIDE, _FAR = range(5)


def scale_faults(
    images: np.ndarray, low: Sequence[float], high: Sequence[float], floor: Sequence[float]
) -> np.ndarray:
    """How each image stands to the training data's values, for `check_scale`.

    Args:
        images: [count, height, width, channels], in the run's format.
        low, high: the training data's extremes, by channel or for all together.
        floor: the magnitudes that any image exceeds somewhere, however dark it is.
    """
    values = images.reshape(len(images), -1, len(low))
    least, most = values.min(1).astype(float), values.max(1).astype(float)
    faults = np.where((np.maximum(-least, most) <= floor).all(1), _FAINT, _FINE)
    span = np.subtract(high, low)
    span = np.where(span > 0, span, np.maximum(np.abs(high), 1))
    # The margins leave room for a far brighter image, and the share for a sensor's glitches.
    for fault, spans in ((_OUTSIDE, 7 if images.dtype == np.uint8 else 4), (_FAR, 40)):
        bottom, top = low - spans * span, high + spans * span
        for row in np.flatnonzero(((least < bottom) | (most > top)).any(1)):
            if ((values[row] < bottom) | (values[row] > top)).mean(0).max() > 0.01:
                faults[row] = fault
    return np.where((least == most).all(1), _BLANK, faults)


def check_scale(
    faults: np.ndarray, low: Sequence[float], high: Sequence[float], *, is_strict: bool = True
) -> None:
    """Refuses images of which most are on another scale or, if strict, any is on a far other."""
    is_off = faults > _FINE
    if 2 * is_off.sum() <= np.sum(faults != _BLANK):
        is_off = (faults == _FAR) & is_strict
    if is_off.any():
        first = int(is_off.argmax())
        how = "are far smaller than" if faults[first] == _FAINT else "lie far outside"
        raise BadValues(
            f"{is_off.sum():,} of {len(faults):,} images, from number {first + 1:,} on, are on "
            f"another scale than the training data: their values {how} its range of "
            f"{min(low):.4g} to {max(high):.4g}. Scale them as the training data was scaled."
        )
