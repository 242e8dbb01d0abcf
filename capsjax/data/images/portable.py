"""Converts one image to a network's input. Ordinary files need only NumPy and Pillow.

Each export carries a copy of this file, so `CapsjaxError` is its only capsjax import.
"""

import functools
import io
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageFile, ImageSequence

from capsjax.errors import CapsjaxError

File = str | Path | bytes
Format = Any  # with the fields of a PictureFormat

MAX_PIXELS = 150_000_000
FEW_BANDS = 16  # a saved array's axis of at most this length may be taken for its channels
IS_PILLOW_13 = int(Image.__version__.split(".")[0]) >= 13
# A suffix to an interpolation's name: imitate Pillow 12's resizing on 13, or 13's on 12.
OTHER_PILLOW = ", as the other Pillow"

# Only these are opened, whatever a file is called: some others, such as EPS, run a program.
_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "GIF", "TIFF", "WEBP", "JPEG2000", "AVIF", "HEIF")
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
_TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
_NPY, _PNG, _TIFF = b"\x93NUMPY", b"\x89PNG", (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SUBFILE, _BITS, _PHOTOMETRIC, _ORIENTATION, _PLANAR = 254, 258, 262, 274, 284
_EXTRA, _SAMPLE_FORMAT, _NO_DATA = 338, 339, 42113
_SOLID, _LEAST_CORE = 240, 0.1  # in a cut-out, at least this share of what shows is so opaque
_PLAIN_LEVELS = 16  # under a drawing's transparent pixels there are no more values than this


def decoded(item: Any, to: Format, *, exact: bool = False) -> Image.Image | np.ndarray:
    """A file, Pillow image or array as an upright image, or as values [height, width, channels].

    With `exact`, a file that may hold more than 8-bit pixels is returned as values for any format.
    """
    if isinstance(item, Image.Image):
        if _is_misread(item):
            raise CapsjaxError("Pillow misreads this kind of TIFF. Give its path.")
        is_raw = to.values == "raw" or (exact and item.mode[0] in "IF")
        return values_of(item) if is_raw else upright(item)
    if not isinstance(item, File):
        return arranged(np.asanyarray(item)[None], to)[0]
    if to.values != "raw":
        if to.refuses_pages and not exact and is_stack(item):
            raise CapsjaxError("It has several pages, and the run reads one. Save each separately.")
        try:
            with opened(item) as image:
                if not (_is_misread(image) or (exact and _may_hold_more(image))):
                    return upright(_drafted(image, to))
        except (OSError, SyntaxError, ValueError):  # also for many bands, or a long comment
            if not kind_of(item):
                raise
    return stored_values(item, to)


def conform(image: Image.Image | np.ndarray, to: Format) -> np.ndarray:
    """Converts the result of `decoded` to the format `to`. Transparent pixels become white."""
    if to.values == "raw":
        values, shape = np.asanyarray(image), (to.height, to.width, to.channels)
        check_numbers(values, to)
        values = to_floats(values)
        if values.shape[2] != to.channels:
            what = "slices" if "depth" in to.axes else "channels"
            raise CapsjaxError(
                f"It has {values.shape[2]} {what}, where {to.channels} are expected."
            )
        if to.height == 1 < len(values):  # resizing would average them
            raise CapsjaxError(f"It has {len(values)} rows, where an example is one signal.")
        if values.shape == shape:
            return values
        if to.longest and not to.shortest <= values.shape[1] <= to.longest:
            raise CapsjaxError(
                f"It has {values.shape[1]} samples, and the training signals allow at least "
                f"{to.shortest} and at most {to.longest}. Cut or resample it, or train a new run "
                "with data.resize=stretch."
            )
        planes = np.ascontiguousarray(np.moveaxis(values, 2, 0))
        # 0 may lie far outside a sensor's range, so a border gets its channel's mean.
        return np.stack([_resized(Image.fromarray(x), to, float(x.mean())) for x in planes], -1)
    if isinstance(image, Image.Image) and image.mode[0] in "IF":  # Pillow would clip these
        image = values_of(image)
    if isinstance(image, np.ndarray):
        if image.shape[2] not in (1, 3, 4) or (len(image) == 1 < to.height and image.shape[2] == 1):
            raise CapsjaxError(
                f"Its shape {image.shape} is no grey or colour image's. Move the channels to the "
                "last axis, or set data.values=raw."
            )
        pixels = to_bytes(image, to.is_8_bit)
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image = on_white(image)
    if image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    if image.mode != (mode := "L" if to.channels == 1 else "RGB"):
        image = image.convert(mode)
    return np.atleast_3d(_resized(image, to))


def on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def has_band(image: Image.Image) -> bool:
    """Whether the alpha channel holds data: real opacity is 0 or full nearly everywhere.

    A sparse stain is mostly 0 too. Unlike a cut-out, it has no solid core, and unlike the soft
    lines of a drawing, it would hide an image.
    """
    clear, *levels, opaque = counts = image.getchannel("A").histogram()
    if sum(levels) > clear + opaque:
        return True
    if sum(counts[_SOLID:]) >= _LEAST_CORE * sum(counts[1:]):
        return False
    pixels = np.asarray(image)
    return len(np.unique(pixels[pixels[..., -1] == 0][:, :-1])) > _PLAIN_LEVELS


def arranged(stack: np.ndarray, to: Format) -> np.ndarray:
    """Reorders a stack from the format's `axes`, or the usual ones, to channels-last 4D."""
    count, *shape = stack.shape
    sizes = {
        name: int(size or -1) for name, _, size in (x.partition("=") for x in to.axes.split(","))
    }
    if len(shape) == 1 and max(sizes.values()) > 0:
        try:
            stack = stack.reshape(count, *sizes.values())
        except ValueError:
            raise CapsjaxError(f"A row of {shape[0]:,} values does not fit {to.axes}.") from None
    # A run trained on channels-first data must still accept its own, channels-last splits.
    is_stored = shape == [to.height, to.width, to.channels]
    is_photo = to.axes.startswith("channels,") and to.channels <= 4  # which may have any size
    leads = is_photo or (is_stored and to.axes.startswith(("channels,", "depth,")))
    is_usual = leads and len(shape) == 3 and shape[2] == to.channels != shape[0]
    if to.axes and stack.ndim == 1 + len(sizes) and not is_usual:
        order = [x for x in ("height", "width", "length", "depth", "channels") if x in sizes]
        stack = stack.transpose(0, *(1 + [*sizes].index(name) for name in order))
        sides = (1, stack.shape[1]) if "length" in sizes else stack.shape[1:3]
        return stack.reshape(count, *sides, -1)
    if not 1 <= len(shape) <= 3 or 0 in shape:
        axes = to.axes.replace(",", ", ") or "height, width, channels"
        raise CapsjaxError(f"The shape {tuple(shape)} is not one example's ({axes}).")
    if len(shape) == 1:
        return stack[:, None, None] if to.height == to.width == 1 else stack[:, None, :, None]
    if shape[:2] == [1, 1] and to.height == to.channels == 1:  # this run takes a row as a signal
        return stack.reshape(count, 1, -1, 1)
    if len(shape) == 2:
        return stack[:, None] if to.height == 1 and shape[1] == to.channels else stack[..., None]
    return stack


def is_one_example(shape: tuple[int, ...], to: Format) -> bool:
    """Whether an array of this shape is one example, as opposed to a stack of them."""
    if len(shape) < 2 or shape == (to.height, to.width, to.channels):
        return True
    if to.axes:
        return "=" not in to.axes and len(shape) == len(to.axes.split(","))
    if to.values == "raw" and to.height == 1:
        return len(shape) == 2 and shape[1] == to.channels and to.width > 1
    is_strip = len(shape) == 2 and max(shape) > 2 * min(shape)  # unlike a photograph
    if is_strip and shape[1] == to.height * to.width * to.channels > to.width:
        raise CapsjaxError(
            f"The array {shape} seems to hold flattened images. Reshape them or, if it is one "
            "image, put it in a list."
        )
    depths = (to.channels,) if to.values == "raw" else (1, 3, 4)
    if len(shape) == 3 and 1 < shape[0] == to.channels and shape[2] not in depths:
        raise CapsjaxError(
            f"The array {shape} may be one image, or {shape[0]} grey ones. Put the channels last."
        )
    return len(shape) == 2 or (len(shape) == 3 and shape[2] in depths)


def listed(images: Any) -> Any:
    """Puts a lone file or Pillow image in a list, and replaces open files by their bytes."""

    def is_open(item: Any) -> bool:
        return hasattr(item, "read") and not hasattr(item, "shape")

    if isinstance(images, File | os.PathLike | Image.Image) or is_open(images):
        images = [images]
    if not isinstance(images, list | tuple | Iterator):
        return images
    return [_content(x) if is_open(x) else x for x in images]


def _content(file: Any) -> bytes:
    with suppress(AttributeError, OSError):  # a file that was just written stands at its end
        file.seek(0)
    if not isinstance(file.read(0), bytes):
        raise CapsjaxError("A file is open as text. Give its path, or open an image with 'rb'.")
    return file.read()


# Files


@functools.cache
def _formats() -> tuple[str, ...]:
    with suppress(ImportError):  # only HEIC files need it
        import pi_heif

        if "HEIF" not in Image.OPEN:  # the caller may have registered pillow-heif
            pi_heif.register_heif_opener()
    Image.init()
    # Pillow logs each TIFF of many bands as an error, which Python would print.
    logging.getLogger("PIL.TiffImagePlugin").addHandler(logging.NullHandler())
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def _stream(file: File) -> BinaryIO:
    # Making a Path costs more than opening the file does.
    return io.BytesIO(file) if isinstance(file, bytes) else io.BufferedReader(io.FileIO(file))


@contextmanager
def opened(file: File) -> Iterator[ImageFile.ImageFile]:
    # Given a path, Pillow scrambles an uncompressed TIFF that is stored on its side.
    with _stream(file) as content, Image.open(content, formats=_formats()) as image:
        _check_size(image.width * image.height)
        yield image


def kind_of(file: File) -> str:
    """The type by content, if Pillow may not read it fully: dicom, npy, png or tiff. Else ""."""
    with _stream(file) as content:
        start = content.read(132)
    kinds = {"dicom": start[128:] == b"DICM", "npy": start.startswith(_NPY)}
    kinds |= {"png": start.startswith(_PNG), "tiff": start.startswith(_TIFF)}
    return next((kind for kind, fits in kinds.items() if fits), "")


def _is_misread(image: Image.Image) -> bool:
    """Whether it is a TIFF of over 8 bits whose planes Pillow scrambles or fails to invert."""
    tags = getattr(image, "tag_v2", {})
    return max(tags.get(_BITS, [8])) > 8 and (tags.get(_PLANAR) == 2 or tags.get(_PHOTOMETRIC) == 0)


def _may_hold_more(image: ImageFile.ImageFile) -> bool:
    coding = str([tile.args for tile in image.tile])
    is_deep = image.mode[0] in "IF" or (image.format != "BMP" and ";16" in coding)
    tags = getattr(image, "tag_v2", {})
    is_signed = 2 in tags.get(_SAMPLE_FORMAT, ())
    return is_deep or is_signed or _has_pages(image) or 0 in tags.get(_EXTRA, ())


def _has_pages(image: Image.Image) -> bool:
    """Whether the file has several pages or frames. A camera's previews do not count."""
    return image.format not in ("MPO", "HEIF") and getattr(image, "is_animated", False)


def is_stack(file: File) -> bool:
    """Whether it is a TIFF with a second page that is no thumbnail or transparency mask."""
    if kind_of(file) == "tiff":
        with suppress(OSError, EOFError, SyntaxError, ValueError), opened(file) as image:
            size = image.size
            image.seek(1)
            return image.size == size and not image.getexif().get(_SUBFILE, 0) & 0b101
    return False


def _drafted(image: ImageFile.ImageFile, to: Format) -> ImageFile.ImageFile:
    if to.drafts:
        side = 4 * max(to.height, to.width)  # the margin keeps the loss invisible
        image.draft(None, (side, side))
    return image


def upright(image: Image.Image) -> Image.Image:
    """Applies the EXIF orientation. Unlike `exif_transpose`, it survives a mistyped tag."""
    if isinstance(image, ImageFile.ImageFile) and image.tile and image.format == "TIFF":
        image.filename, name = "", image.filename  # see `opened`
        image.load()
        image.filename = name
    image.load()  # loading a TIFF applies its orientation
    with suppress(Exception):  # Pillow raises many kinds, and most images have no orientation tag
        image = image.transpose(Image.Transpose[_TURNS[image.getexif()[_ORIENTATION]]])
        # The copy still has the tag, and would be turned again.
        image.info = {key: x for key, x in image.info.items() if key == "transparency"}
    return image


def turned(values: np.ndarray, orientation: int) -> np.ndarray:
    """Applies an EXIF orientation to an array, as `upright` does to an image."""
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    values = values[::-1] if orientation in (3, 4, 7, 8) else values
    return values[:, ::-1] if orientation in (2, 3, 6, 7) else values


def values_of(image: Image.Image) -> np.ndarray:
    """An image's values [height, width, channels]. A palette image is expanded to RGB."""
    image = upright(image)
    values = np.atleast_3d(np.asarray(image.convert("RGB") if image.mode[0] == "P" else image))
    is_16_bit = image.mode == "I" and values.min() >= 0 and 255 < values.max() < 2**16
    return values.astype(np.uint16) if is_16_bit else values  # such PGM files open as 32-bit


def stored_values(file: File, to: Format) -> np.ndarray:
    """Every value of a file, as [height, width, channels]. Pages and frames are channels."""
    kind = kind_of(file)
    with _stream(file) as content:
        if kind == "npy":
            return _from_saved(np.load(content, allow_pickle=False), to)
        if kind in ("tiff", "dicom"):
            return _tiff(content, to) if kind == "tiff" else _dicom(content)
        if kind == "png" and b"acTL" not in (stored := content.read())[:200]:  # not animated
            return _png(stored)
    with opened(file) as image:
        if _has_pages(image):
            return np.dstack([np.asarray(x.convert("RGB")) for x in ImageSequence.Iterator(image)])
        return values_of(image)


def _png(content: bytes) -> np.ndarray:
    import imagecodecs

    _check_size(int.from_bytes(content[16:20], "big") * int.from_bytes(content[20:24], "big"))
    values = np.atleast_3d(imagecodecs.png_decode(content))
    if b"eXIf" in content:
        with suppress(Exception), opened(content) as image:
            return turned(values, image.getexif()[_ORIENTATION])
    return values


def is_saved_array(series: Any) -> bool:
    """Whether a TIFF's series is an array that tifffile saved, whose axes have no names."""
    return series.axes == "QYX" and series.kind == "shaped"


def _from_saved(values: np.ndarray, to: Format) -> np.ndarray:
    if not to.axes and has_channels_first(values.shape):
        values = np.moveaxis(values, 0, 2)
    return arranged(values[None], to)[0]


def _planes(series: Any, to: Format) -> np.ndarray:
    if is_saved_array(series):
        return _from_saved(series.asarray(), to)
    values = np.moveaxis(series.asarray(), [*map(series.axes.index, "YX")], (0, 1))
    return values.reshape(*values.shape[:2], -1)


def _tiff(file: BinaryIO, to: Format) -> np.ndarray:
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        first: Any = tiff.series[0]
        page = first.keyframe
        _check_size(first.size // 4)
        # Bands that were written one by one are a series each. A thumbnail has another size.
        sizes = [(x.keyframe.imagelength, x.keyframe.imagewidth) for x in tiff.series]
        same = (x for x, size in zip(tiff.series, sizes, strict=True) if size == sizes[0])
        values = np.dstack([_planes(x, to) for x in same if not x.keyframe.is_mask])
        tags = {code: page.tags.valueof(code) for code in (_ORIENTATION, _NO_DATA)}
        colours = page.colormap if page.photometric == 3 and values.itemsize == 1 else None
    if tags[_NO_DATA] and values.itemsize > 1:  # an 8-bit no-data value is no outlier
        # Writers round the extreme float when they put it in the tag.
        own, marker = (np.clip(x, -1e38, 1e38) for x in (values, float(tags[_NO_DATA])))
        values = np.where(own == float(marker), np.nan, values).astype(np.float32)
    if colours is not None:
        values = (colours.T >> 8).astype(np.uint8)[values]
    elif page.photometric == 0:  # white is zero
        values = 1 - values if values.dtype.kind == "f" else np.invert(values)
    return turned(values.reshape(*values.shape[:2], -1), tags[_ORIENTATION])


def read_dicom(file: BinaryIO | str, **options: Any) -> Any:
    try:
        import pydicom
    except ImportError:
        raise CapsjaxError("DICOM needs the `medical` extra: pip install pydicom.") from None
    return pydicom.dcmread(file, **options)


def _dicom(file: BinaryIO) -> np.ndarray:
    """A DICOM file's values in its modality's units, such as Hounsfield's, with white highest."""
    scan = read_dicom(file)
    from pydicom.pixels import processing

    _check_size(scan.Rows * scan.Columns)
    values = stored = scan.pixel_array
    if scan.PhotometricInterpretation == "MONOCHROME1":
        values = (-1 if scan.PixelRepresentation else 2**scan.BitsStored - 1) - values
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        values = processing.apply_color_lut(values, scan)
    elif not (is_padding := stored == scan.get("PixelPaddingValue")).all():
        values = np.where(is_padding, values[~is_padding].min(), values)
    frames = values.reshape(int(scan.get("NumberOfFrames") or 1), scan.Rows, scan.Columns, -1)
    scaled = [processing.apply_modality_lut(x, _rescaling(scan, at)) for at, x in enumerate(frames)]
    is_8_bit = values.dtype == np.uint8 and np.array_equal(scaled, frames)
    return np.dstack([*frames]) if is_8_bit else np.dstack(scaled).astype(np.float32)


def _rescaling(scan: Any, frame: int) -> Any:
    """Where a frame's slope and intercept are. An enhanced file has them in its groups."""
    own = scan.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1]
    groups = [*own, *scan.get("SharedFunctionalGroupsSequence", [])]
    return next((x for y in groups for x in y.get("PixelValueTransformationSequence", [])), scan)


def has_channels_first(shape: tuple[int, ...]) -> bool:
    """Whether a saved array's last two of three axes are equal, or clearly the longer ones."""
    if len(shape) != 3 or shape[0] == shape[1]:
        return False
    return shape[1] == shape[2] or 1 < shape[0] <= min(FEW_BANDS, shape[1] / 1.5, shape[2] / 1.5)


def _check_size(pixels: int) -> None:
    if pixels > MAX_PIXELS:
        raise Image.DecompressionBombError


# Values


def to_bytes(values: np.ndarray, refuses_12_bits: bool = False) -> np.ndarray:
    """Pixel values of any type as uint8. Raises where their scale is unclear."""
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind not in "iu":
        values = to_floats(values)
    low, high = values.min(), values.max()
    if values.dtype.str[1:] == "u2":
        is_dark = refuses_12_bits and high < 2**12 and (values % 257).any()
        if high <= 1 or (high > 255 and not is_dark):
            return np.rint(values / np.float32(257)).astype(np.uint8)
        fault = f"16-bit values no higher than {high}, which is nearly black. Scale them up"
    elif values.dtype.kind in "iu":
        if low >= 0 and high <= 255:
            is_masked = np.ma.isMaskedArray(values)  # then the hidden values may be anything
            return (np.asarray(values).clip(0, 255) if is_masked else values).astype(np.uint8)
        fault = f"integers from {low} to {high}. Scale them to 0 to 255"
    elif low >= -1e-3 and high <= 1 + 1e-3:
        return np.rint(values * 255).astype(np.uint8)
    else:
        mend = "Divide by 255" if low >= 0 else "Undo any standardising"
        fault = f"floats from {low:.4g} to {high:.4g}, outside 0 to 1. {mend}"
    raise CapsjaxError(f"It has {fault}, or train with data.values=raw.")


def check_numbers(values: np.ndarray, to: Format) -> None:
    """Refuses raw values of a narrower type than the training files', as an 8-bit copy has."""
    is_8_bit, is_whole = values.dtype.itemsize == 1, values.dtype.kind in "biu"
    if (to.numbers and is_8_bit) or (to.numbers == "float" and is_whole):
        raise CapsjaxError(
            f"It has {values.dtype} values and the training files had wider ones, so it may be on "
            "another scale, as a copy or a DICOM file's pixel_array is. Give the original file or, "
            "if the scale is the same, float32 values."
        )


def to_floats(values: np.ndarray) -> np.ndarray:
    """[..., height, width, channels] as float32. A NaN becomes its image's mean in that channel."""
    if values.dtype.kind not in "biuf":
        mend = " Give the real and imaginary parts as two channels." * (values.dtype.kind == "c")
        raise CapsjaxError(f"It must hold real numbers, not {values.dtype}.{mend}")
    with np.errstate(over="ignore"):
        values = np.ma.filled(values.astype(np.float32, copy=False), np.nan)
    if np.isfinite(values).all():
        return values
    if np.isinf(values).any():
        raise CapsjaxError("It has infinite values. Mend or remove them.")
    if (is_gap := np.isnan(values)).all((-3, -2)).any():
        raise ValueError("a whole channel is NaN or marked as no data")
    return np.where(is_gap, np.nanmean(values, (-3, -2), keepdims=True), values)


# Sizes


def _resized(image: Image.Image, to: Format, border: float = 0) -> np.ndarray:
    if image.size == (to.width, to.height):
        return np.asarray(image)
    if to.resize == "crop":
        scale = min(image.width / to.width, image.height / to.height)
        left = max(0.0, (image.width - scale * to.width) / 2)
        top = max(0.0, (image.height - scale * to.height) / 2)
        return np.asarray(_scaled(image, (left, top, image.width - left, image.height - top), to))
    if to.resize == "pad":
        scale = min(to.width / image.width, to.height / image.height)
        width, height = (max(1, round(scale * side)) for side in image.size)
        size = SimpleNamespace(height=height, width=width, interpolation=to.interpolation)
        fitted = np.asarray(_scaled(image, (0, 0, *image.size), size))
        padded = np.full((to.height, to.width, *fitted.shape[2:]), border, fitted.dtype)
        top, left = (to.height - height) // 2, (to.width - width) // 2
        padded[top : top + height, left : left + width] = fitted
        return padded
    if to.interpolation.startswith("opencv") and to.values != "raw":
        return _as_opencv(np.atleast_3d(np.asarray(image)), to.height, to.width)
    return np.asarray(_scaled(image, (0, 0, *image.size), to))


def _scaled(image: Image.Image, box: tuple[float, ...], to: Format) -> Image.Image:
    """Pillow's `resize`, or on request that of the Pillow with which a run may have been trained.

    Pillow rounds and clips after each axis. Up to 12 it takes the width first. From 13 on it takes
    the height first if that shrinks far more, which changes a tall image's pixels slightly.
    """
    left, top, right, bottom = box
    name, as_other, _ = to.interpolation.partition(OTHER_PILLOW)
    resample = Image.Resampling.LANCZOS if name == "lanczos" else Image.Resampling.BILINEAR
    if not as_other or image.height - to.height <= max(0, 2 * (image.width - to.width)):
        return image.resize((to.width, to.height), resample, (left, top, right, bottom))
    if IS_PILLOW_13:
        image = image.resize((to.width, image.height), resample, (left, 0, right, image.height))
        return image.resize((to.width, to.height), resample, (0, top, to.width, bottom))
    image = image.resize((image.width, to.height), resample, (0, top, image.width, bottom))
    return image.resize((to.width, to.height), resample, (left, 0, right, to.height))


def _as_opencv(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Bilinear, without antialiasing."""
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
    """A code for each image that compares its values with the training data's, for `check_scale`.

    Args:
        images: [count, height, width, channels], in the run's format.
        low, high: the training data's extremes, by channel or for all together.
        floor: a magnitude that even the darkest valid image exceeds somewhere.
    """
    values = images.reshape(len(images), -1, len(low))
    least, most = values.min(1).astype(float), values.max(1).astype(float)
    faults = np.where((np.maximum(-least, most) <= floor).all(1), _FAINT, _FINE)
    span = np.subtract(high, low)
    span = np.where(span > 0, span, np.maximum(np.abs(high), 1))
    # The margins allow for a much brighter image, and the 1% share for a sensor's glitches.
    for fault, spans in ((_OUTSIDE, 7 if images.dtype == np.uint8 else 4), (_FAR, 40)):
        bottom, top = low - spans * span, high + spans * span
        for row in np.flatnonzero(((least < bottom) | (most > top)).any(1)):
            if ((values[row] < bottom) | (values[row] > top)).mean(0).max() > 0.01:
                faults[row] = fault
    return np.where((least == most).all(1) & (values.shape[1] > 1), _BLANK, faults)


def check_scale(
    faults: np.ndarray, low: Sequence[float], high: Sequence[float], *, is_strict: bool = True
) -> None:
    """Raises if most images are on the wrong scale or, with `is_strict`, if any is far off it."""
    is_off = faults > _FINE
    if 2 * is_off.sum() <= np.sum(faults != _BLANK):
        is_off = (faults == _FAR) & is_strict
    if is_off.any():
        first = int(is_off.argmax())
        how = "are far smaller than" if faults[first] == _FAINT else "lie far outside"
        raise CapsjaxError(
            f"{is_off.sum():,} of {len(faults):,} images, from number {first + 1:,} on, are on "
            f"another scale than the training data: their values {how} its range of "
            f"{min(low):.4g} to {max(high):.4g}. Scale them as the training data was scaled."
        )
