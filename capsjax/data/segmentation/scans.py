"""Reads an image or a volume, and resamples it to the network's grid.

An export of a segmenter carries a copy of this file, after its copy of `portable`.
"""

import os
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from capsjax.data.images.portable import File, Format, decoded, has_band, on_white, values_of
from capsjax.errors import CapsjaxError

NIFTI_ENDINGS = (".nii", ".nii.gz")
AS_STORED = SimpleNamespace(values="pixels", drafts=False, axes="", height=0, width=0, channels=0)

_MILLIMETRES = {"meter": 1e3, "micron": 1e-3}
_SAME_SPACING = 0.03  # a smaller relative difference is not worth the blur of resampling
_MOST_VOXELS = 2**31


class Scan(NamedTuple):
    """An upright image, or a volume whose axes run to the right, the front and the top.

    Attributes:
        values: [*space, channels].
        affine: for a NIfTI volume, the map from voxel indices to millimetres.
        nifti: the volume as it is stored.
    """

    values: np.ndarray
    affine: np.ndarray | None = None
    nifti: Any = None

    @property
    def spacing(self) -> np.ndarray | None:
        return None if self.affine is None else np.linalg.norm(self.affine[:3, :3], axis=0)


class Gridded(NamedTuple):
    """A scan's `values` on the network's grid, how to standardise them, and its own `sides`."""

    values: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray
    sides: tuple[int, ...]


def stored_scan(item: Any) -> Scan | Image.Image | np.ndarray:
    """A NIfTI file as a scan, an ordinary file as an image, and an array as it is."""
    item = os.fspath(item) if isinstance(item, os.PathLike) else item
    if isinstance(item, str) and item.lower().endswith(NIFTI_ENDINGS):
        return _nifti(item)
    if isinstance(item, str) and item.lower().endswith(".npy"):
        return np.load(item, allow_pickle=False)
    if isinstance(item, File | Image.Image):
        image = decoded(item, AS_STORED, exact=True)
        return image if isinstance(image, Image.Image) else Scan(image)
    return np.asarray(item)


def read_scan(item: Any, axes: int) -> Scan:
    """Reads a file or an array that has `axes` spatial axes. Any channels come last."""
    scan = stored_scan(item)
    if isinstance(scan, Image.Image):
        scan = Scan(values_of(_flattened(scan)))
    elif not isinstance(scan, Scan):
        scan = Scan(scan[..., None] if scan.ndim == axes else scan)
    values = scan.values
    if values.ndim != axes + 1 or not values.size or values.dtype.kind not in "biuf":
        wanted = "a volume" if axes == 3 else "an image"
        raise CapsjaxError(
            f"it has {values.dtype} of shape {values.shape}, where the run needs {wanted}"
        )
    if values.shape[-1] == 3 and all(
        np.array_equal(values[..., 0], values[..., x]) for x in (1, 2)
    ):
        values = values[..., :1]
    if values.dtype.kind == "f":
        values = values.astype(np.float32, copy=False)
        if not (is_known := np.isfinite(values)).all():
            space = tuple(range(axes))
            mean = values.sum(space, float, where=is_known) / is_known.sum(space).clip(1)
            values = np.where(is_known, values, mean.astype(np.float32))
    return scan._replace(values=values.astype(values.dtype.newbyteorder("="), copy=False))


def _flattened(image: Image.Image) -> Image.Image:
    """Makes transparent pixels white, unless the fourth channel holds data rather than alpha."""
    if image.mode == "RGBA" and has_band(image):
        return image
    image = on_white(image)
    return image if image.mode[0] in "LIF" and image.mode != "LAB" else image.convert("RGB")


def import_nibabel() -> Any:
    try:
        import nibabel
    except ImportError:
        raise CapsjaxError("NIfTI needs the `medical` extra: pip install nibabel") from None
    return nibabel


def _nifti(path: str) -> Scan:
    nibabel = import_nibabel()
    stored = nibabel.load(path, mmap=False)
    values = np.asarray(stored.dataobj)
    values = values.reshape(*(*values.shape, 1, 1)[:3], -1)
    turns = nibabel.io_orientation(stored.affine)
    affine = stored.affine @ nibabel.orientations.inv_ornt_aff(turns, values.shape[:3])
    affine[:3] *= _MILLIMETRES.get(stored.header.get_xyzt_units()[0], 1)
    return Scan(nibabel.apply_orientation(values, turns), affine, stored)


def as_stored(mask: np.ndarray, scan: Scan) -> np.ndarray:
    """A mask of the scan, with its axes in the order and direction of the scan's file."""
    if scan.nifti is None:
        return mask
    nibabel = import_nibabel()
    turns = nibabel.io_orientation(scan.nifti.affine)
    back = nibabel.orientations.ornt_transform(nibabel.io_orientation(np.eye(4)), turns)
    return nibabel.apply_orientation(mask, back).reshape(scan.nifti.shape[:3])


def gridded(scan: Scan, to: Format) -> Gridded:
    """Resamples a scan to the network's grid. One without a spacing gets the training data's."""
    values, sides = scan.values, scan.values.shape[:-1]
    if to.values == "pixels" and (values.shape[-1], to.channels) == (3, 1):
        values = values @ np.array([[0.299], [0.587], [0.114]], np.float32)
    if values.shape[-1] != to.channels and (values.shape[-1], to.channels) != (1, 3):
        raise CapsjaxError(f"it has {values.shape[-1]} channels, and the run has {to.channels}")
    spacing = to.spacing if scan.spacing is None else scan.spacing
    factors = np.divide(spacing, np.multiply(to.spacing, to.shrink))
    factors[abs(factors - 1) < _SAME_SPACING] = 1
    if (wanted := np.rint(factors * sides).clip(1)).prod() > max(_MOST_VOXELS, values.size):
        raise CapsjaxError(f"its voxels measure {spacing}, far more than the usual {to.spacing}")
    if tuple(wanted) != sides:
        planes = np.moveaxis(values, -1, 0)
        values = np.stack([_resampled(plane, wanted / sides) for plane in planes], -1)
    mean, deviation = moments(values, to.values == "pixels")
    if to.mean:
        is_far = (abs(mean - to.mean) + deviation > 40 * np.array(to.deviation)).any()
        if is_far or ((abs(mean) + deviation < np.divide(to.deviation, 90)).all() and mean.any()):
            raise CapsjaxError("its values are on another scale than the training data's")
        mean, deviation = np.array(to.mean), np.array(to.deviation)
    return Gridded(values, mean, np.where(deviation > 0, deviation, 1), sides)


def _resampled(plane: np.ndarray, factors: np.ndarray) -> Any:
    from scipy import ndimage

    smooth = ndimage.gaussian_filter(plane, (1 / factors - 1).clip(0) / 2, output=np.float32)
    return ndimage.zoom(smooth, factors, order=1, mode="nearest", grid_mode=True)


def moments(values: np.ndarray, is_joint: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's mean and deviation, or with `is_joint` one of each, which preserves hues."""
    space = None if is_joint else tuple(range(values.ndim - 1))
    mean = np.atleast_1d(values.mean(space, float))
    slabs = np.array_split(values, values.size // 2**20 + 1)  # slabs bound the memory
    squares = sum(np.square(slab - mean).sum(space) for slab in slabs)
    return mean, np.sqrt(np.atleast_1d(squares) * mean.size / values.size)
