"""Reads an image or a volume, and resamples it to the network's grid.

An export of a segmenter carries a copy of this file, after its copy of `portable`.
"""

import os
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from capsjax.data.images.portable import (
    File,
    Format,
    check_numbers,
    decoded,
    has_band,
    on_white,
    values_of,
)
from capsjax.errors import CapsjaxError

NIFTI_ENDINGS = (".nii", ".nii.gz")
AS_STORED = SimpleNamespace(
    values="pixels", drafts=False, refuses_pages=False, axes="", height=0, width=0, channels=0
)
ARRAYS, MIXED = "arrays", "mixed"  # in place of the training volumes' voxel order

_MILLIMETRES = {1: 1e3, 3: 1e-3}  # NIfTI's codes for metres and microns
_SAME_SPACING = 0.03  # a smaller relative difference is not worth the blur of resampling
_OVERSHOOT = 0.3  # how far resizing may take pixels beyond their range
_NO_DATA = (-9999, -32767, -32768, -99999)
_MOST_VOXELS = 2**31
_LEAST_SPACING = 0.01  # of the usual one; anything smaller is in other units


class Scan(NamedTuple):
    """An upright image, or a volume whose axes run to the right, the front and the top.

    Attributes:
        values: [*space, channels].
        affine: for a NIfTI volume, the map from voxel indices to millimetres.
        nifti: the volume as it is stored.
        order: the voxel order that it was turned from, such as "LAS".
        is_merged: whether its one channel stands for three equal ones.
        bands: an RGBA image as it is stored, for a run of four channels.
        modalities: the values of each modality, if those were given apart.
    """

    values: np.ndarray
    affine: np.ndarray | None = None
    nifti: Any = None
    order: str = ""
    is_merged: bool = False
    bands: np.ndarray | None = None
    modalities: Mapping[str, np.ndarray] = {}

    @property
    def spacing(self) -> np.ndarray | None:
        return None if self.affine is None else np.linalg.norm(self.affine[:3, :3], axis=0)


class Gridded(NamedTuple):
    """A scan's `values` on the network's grid, how to standardise them, and its own `sides`."""

    values: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray
    sides: tuple[int, ...]


def is_nifti(item: Any) -> bool:
    """Whether it is a NIfTI image that NiBabel has opened."""
    return hasattr(item, "get_qform")


def stored_scan(item: Any) -> Scan | Image.Image | np.ndarray:
    """A NIfTI file as a scan, an ordinary file as an image, and an array as it is."""
    item = os.fspath(item) if isinstance(item, os.PathLike) else item
    if isinstance(item, str) and item.lower().endswith(NIFTI_ENDINGS):
        return _nifti(_import_nibabel().load(item, mmap=False))
    if is_nifti(item):
        return _nifti(item)
    if isinstance(item, str) and item.lower().endswith(".npy"):
        return np.load(item, allow_pickle=False)
    if isinstance(item, File | Image.Image):
        image = decoded(item, AS_STORED, exact=True)
        return image if isinstance(image, Image.Image) else Scan(image)
    return np.asarray(item)


def read_scan(item: Any, axes: int, fills_markers: bool = True) -> Scan:
    """Reads a file, an array or a dict of them by modality. Channels follow the `axes` of space."""
    if isinstance(item, Mapping):
        items = {str(modality).lower(): x for modality, x in item.items()}
        return _joined({x: read_scan(items[x], axes, fills_markers) for x in sorted(items)})
    if np.ma.is_masked(item) and item.itemsize > 1:  # an 8-bit no-data value is no outlier
        item = np.ma.filled(item.astype(np.float32), np.nan)
    scan = stored_scan(item)
    if isinstance(scan, Image.Image):
        is_cut_out = scan.mode == "RGBA" and scan.getchannel("A").getextrema() != (255, 255)
        scan = Scan(values_of(_flattened(scan)), bands=np.asarray(scan) if is_cut_out else None)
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
        values, scan = values[..., :1], scan._replace(is_merged=True)
    is_gap = _marked(values) if fills_markers and values.dtype.kind in "if" else np.False_
    if values.dtype.kind == "f":
        values = np.where(is_gap, np.nan, values) if is_gap.any() else values
        is_gap = ~np.isfinite(values := values.astype(np.float32, copy=False))
    if is_gap.any():
        space = tuple(range(axes))
        mean = values.sum(space, float, where=~is_gap) / (~is_gap).sum(space).clip(1)
        values = np.where(is_gap, mean.astype(values.dtype), values)
    return scan._replace(values=values.astype(values.dtype.newbyteorder("="), copy=False))


def _marked(values: np.ndarray) -> Any:
    """Where the values have a usual no-data value that no other value comes near."""
    low = float(np.fmin.reduce(values, None))
    if low not in _NO_DATA and not low < -1e30:
        return np.False_
    return is_low if ((is_low := values == low) == (values < low / 2)).all() else np.False_


def _joined(scans: dict[str, Scan]) -> Scan:
    first = scans[min(scans)]
    for modality, scan in scans.items():
        if fault := misfit(first, scan.values.shape[:-1], scan.affine, f"its {modality}"):
            raise CapsjaxError(f"{fault}. Resample it, or leave one out with data.pattern")
        if bool(scan.order) != bool(first.order):
            raise CapsjaxError(f"only one of it and its {modality} is NIfTI, with an orientation")
    parts = {modality: scan.values for modality, scan in scans.items()}
    values = np.concatenate([*parts.values()], -1)
    return Scan(values, first.affine, first.nifti, first.order, modalities=parts)


def misfit(scan: Scan, sides: tuple[int, ...], affine: Any, name: str) -> str:
    """Why `name`, of those `sides` and that `affine`, does not lie over the scan. Else ""."""
    if (own := scan.values.shape[:-1]) != sides:
        one, other = ("x".join(map(str, x)) for x in (own, sides))
        return f"it is {one}, and {name} is {other}"
    if scan.affine is not None and affine is not None:
        corners = np.vstack([np.array([*np.ndindex(2, 2, 2)]).T * np.c_[list(sides)], np.ones(8)])
        if abs(np.linalg.solve(scan.affine, affine @ corners) - corners).max() > 0.5:
            return f"by their affines, {name} lies elsewhere"
    return ""


def _flattened(image: Image.Image) -> Image.Image:
    """Makes transparent pixels white, unless the last channel holds data rather than alpha."""
    if image.mode in ("RGBA", "LA") and has_band(image):
        return image
    image = on_white(image)
    return image if image.mode[0] in "LIF" and image.mode != "LAB" else image.convert("RGB")


def _import_nibabel() -> Any:
    try:
        import nibabel
    except ImportError:
        raise CapsjaxError("NIfTI needs the `medical` extra: pip install nibabel") from None
    return nibabel


def _nifti(stored: Any) -> Scan:
    nibabel, values = _import_nibabel(), np.asarray(stored.dataobj)
    if stored.affine is None or not np.linalg.det(stored.affine):
        raise CapsjaxError("its affine gives its voxels no size. Mend its sform")
    values = values.reshape(*(*values.shape, 1, 1)[:3], -1)
    turns = nibabel.io_orientation(stored.affine)
    affine = stored.affine @ nibabel.orientations.inv_ornt_aff(turns, values.shape[:3])
    affine[:3] *= _MILLIMETRES.get(int(stored.header["xyzt_units"]) & 7, 1)
    order = "".join(nibabel.orientations.ornt2axcodes(turns))
    return Scan(in_ras(values, order), affine, stored, order)


def in_ras(values: np.ndarray, order: str) -> np.ndarray:
    """A volume of that voxel order, with its axes running to the right, the front and the top."""
    axes, flipped = _turns(order)
    return np.moveaxis(np.flip(values, flipped), range(len(axes)), axes)


def from_ras(values: np.ndarray, order: str) -> np.ndarray:
    """The inverse of `in_ras`."""
    axes, flipped = _turns(order)
    return np.flip(np.moveaxis(values, axes, range(len(axes))), flipped)


def as_stored(mask: np.ndarray, scan: Scan) -> np.ndarray:
    """A mask of the scan, with its axes in the order and direction that the scan was given in."""
    mask = from_ras(mask, scan.order)
    return mask if scan.nifti is None else mask.reshape(scan.nifti.shape[:3])


def _turns(order: str) -> tuple[list[int], tuple[int, ...]]:
    flipped = tuple(axis for axis, end in enumerate(order) if end in "LPI")
    return ["RLAPSI".index(end) // 2 for end in order], flipped


def oriented(scan: Scan, to: Format) -> Scan:
    """An array has no orientation of its own, so it takes that of the run's training files."""
    if scan.spacing is not None:
        is_plain = scan.order == "RAS" and abs(scan.spacing - 1).max() < _SAME_SPACING
        if to.voxel_order == ARRAYS and not is_plain:
            raise CapsjaxError(
                "the run was trained on arrays, whose orientation and voxel size are unknown. Give "
                "this volume as an array like those"
            )
    elif to.voxel_order == MIXED:
        raise CapsjaxError(
            "it is an array, whose orientation is unknown, as the training files' differ. Give it "
            "as NIfTI"
        )
    elif to.voxel_order not in ("", ARRAYS):
        return scan._replace(values=in_ras(scan.values, to.voxel_order), order=to.voxel_order)
    return scan


def gridded(scan: Scan, to: Format) -> Gridded:
    """Resamples a scan to the network's grid. One without a spacing gets the training data's."""
    if scan.modalities and [*scan.modalities] != [*to.modalities]:
        found, wanted = (", ".join(x) or "none" for x in (scan.modalities, to.modalities))
        raise CapsjaxError(f"it has the modalities {found}, and the run has {wanted}")
    values = scan.values if scan.bands is None or to.channels != 4 else scan.bands
    sides = values.shape[:-1]
    if to.values == "pixels" and to.mean and values.dtype.kind == "f":
        if values.min() < -_OVERSHOOT * max(values.max(), 1):
            raise CapsjaxError("it has negative values, unlike pixels. Undo any standardising")
        values = 255 * values if values.max() <= 1 + _OVERSHOOT else values
    if to.values == "pixels" and (values.shape[-1], to.channels) == (3, 1):
        values = values @ np.array([[0.299], [0.587], [0.114]], np.float32)
    # A grey photograph is a colour one too, but one modality is not three.
    is_grey = scan.is_merged or (to.values == "pixels" and len(sides) == 2)
    if values.shape[-1] != to.channels and (values.shape[-1], to.channels, is_grey) != (1, 3, True):
        wanted = ", ".join(to.modalities) or to.channels
        raise CapsjaxError(f"it has {values.shape[-1]} channels, and the run has {wanted}")
    spacing = to.spacing if scan.spacing is None else scan.spacing
    factors = np.divide(spacing, np.multiply(to.spacing, to.shrink))
    factors[abs(factors - 1) < _SAME_SPACING] = 1
    if (wanted := np.rint(factors * sides).clip(1)).prod() > max(_MOST_VOXELS, values.size):
        raise CapsjaxError(f"its voxels measure {spacing}, far more than the usual {to.spacing}")
    if np.divide(spacing, to.spacing).max() < _LEAST_SPACING:
        raise CapsjaxError(f"its voxels measure {spacing}, far less than the usual {to.spacing}")
    if tuple(wanted) != sides:
        planes = np.moveaxis(values, -1, 0)
        values = np.stack([_resampled(plane, wanted / sides) for plane in planes], -1)
    mean, deviation = moments(values, to.values == "pixels")
    if to.mean:
        is_far = (abs(mean - to.mean) + deviation > 40 * np.array(to.deviation)).any()
        if is_far and not values.any():  # it has no data at all, so it is shown as the mean
            return Gridded(values, mean, deviation + 1, sides)
        level = np.abs(to.mean) + to.deviation
        least = np.minimum(level / 90, to.floor or np.divide(to.deviation, 90))
        if scan.values.dtype == np.uint8 and to.values == "raw":  # perhaps an 8-bit copy
            least = level / 10
        if is_far or ((abs(mean) + deviation < least).all() and mean.any()):
            raise CapsjaxError("its values are on another scale than the training data's")
        check_numbers(scan.values, to)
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
