"""Reading every channel and value of a file as it is stored."""

from pathlib import Path

import numpy as np
from PIL import Image

from capsjax.errors import CapsjaxError

MAX_PIXELS = 150_000_000

_NPY, _PNG, _TIFF = b"\x93NUMPY", b"\x89PNG", (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def signature(file: str | Path) -> bytes:
    with Path(file).open("rb") as content:
        return content.read(8)


def is_png(file: str | Path) -> bool:
    return signature(file).startswith(_PNG)


def read_stored(file: str | Path) -> np.ndarray | None:
    """[height, width, channels] of an .npy, TIFF or PNG file, and None for any other."""
    start = signature(file)
    if start.startswith(_NPY):
        return _channels_last(np.load(file, allow_pickle=False))
    if start.startswith(_TIFF):
        return _tiff(file)
    if not start.startswith(_PNG):
        return None
    import imagecodecs  # Pillow keeps only 8 of a colour PNG's 16 bits

    content = Path(file).read_bytes()
    _check_size(int.from_bytes(content[16:20]) * int.from_bytes(content[20:24]))
    return np.atleast_3d(imagecodecs.png_decode(content))


def _tiff(file: str | Path) -> np.ndarray:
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


def _channels_last(values: np.ndarray) -> np.ndarray:
    if not 1 <= values.ndim <= 3 or not values.size:
        raise CapsjaxError(f"its shape is {values.shape}, and one picture has one to three axes")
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
