"""Masks as people save them. A value is text: a number such as "255", or a colour as "255,0,0"."""

import gzip
import io
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, UInt8
from PIL import Image

from capsjax.config.schema import NONE, DataConfig
from capsjax.data.images.portable import kind_of
from capsjax.data.segmentation.formats import CaseFormat
from capsjax.data.segmentation.scans import Scan, stored_scan
from capsjax.errors import CapsjaxError, first_few

IGNORED = 255  # the class index of ignored pixels in a stored mask
CLEAR, TRANSPARENT = "0,0,0,0", "transparent"  # such pixels' value, and their name in a config
_FOR_BYTES = 64  # such a threshold is meant for masks that reach 255, and not for one of 0 and 1
_MOST_PLANES = 32  # of a one-hot mask
_INVERTED = np.arange(256)[::-1].repeat(3).tolist()  # the palette of ImageJ's masks
OUTLINES, FADES, HIDES = "outlines", "fades", "hides"  # what alpha may do to a mask's colours


class Mask(NamedTuple):
    """A mask as `codes`, which index `values`. A palette image also has each value's colour."""

    codes: Int[np.ndarray, "*space"]
    values: list[str]
    colours: list[str]
    affine: np.ndarray | None = None
    nifti: Any = None
    order: str = ""
    alpha: str = ""
    white: str = "255"


def numbers_of(value: str) -> list[float]:
    return [float(part) for part in value.split(",")]


def value_of(numbers: Any) -> str:
    """A mask value as text. A grey colour collapses to one number."""
    parts = [f"{round(float(x), 3) + 0:.10g}" for x in np.ravel(numbers)]
    return ",".join(parts[:1] if len(set(parts)) == 1 else parts)


def stated(config: DataConfig, key: str) -> str:
    """The value of `ignore_label` or `mask_threshold`, or "" if it is unset or "none"."""
    if (text := getattr(config, key)).lower() in ("", NONE):
        return ""
    if text.lower() == TRANSPARENT and key == "ignore_label":
        return CLEAR
    with suppress(ValueError):
        if len(numbers := numbers_of(text.strip("()[]"))) in (1, 3):
            return value_of(numbers)
    raise CapsjaxError(f"data.{key} is {text!r}. Give one number, a colour as 255,0,0, or none.")


def read_mask(item: Any, config: DataConfig, *, uninverts: bool = True) -> Mask:
    """Reads a file or an array. `uninverts` is `CaseFormat.uninverts_masks`."""
    stored, palette, has_alpha, white = stored_scan(item), None, False, "255"
    if isinstance(stored, Image.Image):
        if uninverts and stored.mode == "P" and stored.getpalette() == _INVERTED:
            stored = Image.fromarray(np.asarray(stored))
        if stored.mode == "P" and stated(config, "ignore_label") != CLEAR:
            palette = _palette_of(stored)
        is_plain = palette is not None or stored.mode in ("L", "LA", "1") or stored.mode[0] in "IF"
        white = "1" if stored.mode == "1" and not stated(config, "mask_threshold") else white
        pixels = np.asarray(stored if is_plain else stored.convert("RGBA"))
        stored, has_alpha = Scan(np.atleast_3d(pixels)), pixels.ndim == 3
    elif not isinstance(stored, Scan):
        if stored.ndim == 3 and len(stored) == 1:
            raise CapsjaxError(f"it has the shape {stored.shape}: put any channels last")
        has_channels = stored.ndim == 4 or (stored.ndim == 3 and stored.shape[-1] in (1, 3))
        if not has_channels and _is_one_hot(stored):  # it would pass for a thin volume
            raise CapsjaxError(f"it is one-hot, of shape {stored.shape}. Give its argmax instead")
        stored = Scan(stored if has_channels else stored[..., None])
    planes = stored.values if has_alpha else _as_saved(_one_plane(stored.values), item, uninverts)
    codes, numbers = _distinct(planes)
    numbers = _whole_again(numbers, stored.nifti)
    values, alpha = _seen(numbers) if has_alpha else ([*map(value_of, numbers)], "")
    colours = []
    if palette is not None:
        colours = [value_of(palette[int(x[0])]) for x in numbers]
        colours = colours if len(set(colours)) == len(colours) else []
    if threshold := stated(config, "mask_threshold"):
        ignored, least = stated(config, "ignore_label"), max(numbers_of(threshold))
        if CLEAR in values and ignored != CLEAR:
            areas = np.bincount(codes.ravel())
            black, clear = (areas[np.equal(values, x)].sum() for x in ("0", CLEAR))
            values = without_alpha(values, is_drawn=bool(clear > black))
        sides = ("0", "255" if least > 1 and ignored != "255" else "1")
        levels = colours if colours and not any("," in x for x in colours) else values
        cut = 1 if least >= _FOR_BYTES and {*levels} - {"0", ignored} == {"1"} else least
        values = [
            ignored if ignored in pair else sides[max(numbers_of(level)) >= cut]
            for level, *pair in zip(levels, values, colours or values, strict=True)
        ]
        colours = []
    if len(merged := list(dict.fromkeys(values))) < len(values):
        codes = np.array([*map(merged.index, values)])[codes]
    return Mask(codes, merged, colours, stored.affine, stored.nifti, stored.order, alpha, white)


def _is_one_hot(array: np.ndarray) -> bool:
    if array.ndim != 3 or array.dtype.kind not in "biuf" or not array.size:
        return False
    if not 1 < array.shape[axis := int(np.argmin(array.shape))] <= _MOST_PLANES:
        return False
    return bool((np.count_nonzero(array, axis) == 1).all() or (array.sum(axis) == 1).all())


def _as_saved(values: np.ndarray, item: Any, uninverts: bool) -> np.ndarray:
    """Undoes what a TIFF's tags do for display.

    ImageJ and tifffile may tag the user's 0 as white. Other writers invert the values to match.
    """
    if not isinstance(item, str | os.PathLike) or kind_of(os.fspath(item)) != "tiff":
        return values
    import tifffile

    with tifffile.TiffFile(item) as tiff:
        page = tiff.pages.first
        is_as_given = page.is_imagej or page.is_shaped or page.software.startswith("tifffile")
        no_data = page.tags.valueof("GDAL_NODATA")
    if uninverts and is_as_given and page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
        values = 1 - values if values.dtype.kind == "f" else np.invert(values)
    if no_data and values.dtype.kind == "f":
        values = np.where(np.isnan(values), np.float32(no_data), values)
    return values


def _whole_again(numbers: np.ndarray, nifti: Any) -> np.ndarray:
    """Under an integer header, NiBabel spreads floats over 256 levels, which turns 1 into 0.996."""
    slope = getattr(getattr(nifti, "dataobj", None), "slope", 1)
    if slope >= 0.5 or np.ptp(numbers) < 200 * slope:
        return numbers
    return numbers.round() if (abs(numbers - numbers.round()) <= slope).all() else numbers


def _palette_of(image: Image.Image) -> UInt8[np.ndarray, "256 3"]:
    """Each number's colour, in which transparency shows as the black of a background."""
    shown = image.crop((0, 0, 256, 1))
    shown.putdata(range(256))
    colours = np.array(shown.convert("RGBA"))[0]
    if not colours[1, 3] and tuple(colours[0]) == (0, 0, 0, 255):  # drawn in black
        colours[0] = 255
    return colours[:, :3] * (colours[:, 3:] > 0)


def _seen(pixels: np.ndarray) -> tuple[list[str], str]:
    """The values of a mask's distinct pixels, and what their last channel, alpha, does to them.

    A lone colour with a soft edge fades to black, so that the edge is like a grey mask's.
    """
    colours, alpha = pixels[:, :-1].astype(float), pixels[:, -1]
    values = [*map(value_of, colours)]
    if len({*values}) > 1 and (alpha.all() or not alpha.any()):  # alpha outlines nothing
        return values, "" if alpha.any() else HIDES
    shown = [value for value, opacity in zip(values, alpha, strict=True) if opacity]
    is_black, is_soft = {*shown} == {"0"}, ((alpha > 0) & (alpha < alpha.max() / 2)).any()
    fades = len({*shown}) == 1 < len(shown) and (is_soft or is_black)
    for at, opacity in enumerate(alpha):
        if not opacity:
            values[at] = CLEAR
        elif is_black and (fades or (opacity < 255 and len(values) > 1)):
            values[at] = value_of(opacity)  # black cannot fade, so its opacity stands for it
        elif fades:
            values[at] = value_of(np.rint(colours[at] * opacity / 255))
    return values, FADES if fades else OUTLINES * (CLEAR in values)


def without_alpha(
    values: list[str], *, is_drawn: bool = False, on_black: bool = False
) -> list[str]:
    """Makes transparent pixels 0. Black becomes 255 if it `is_drawn`, or is all that shows.

    If the dataset's objects are `on_black`, a mask that shows only black is empty.
    """
    black = "255" if is_drawn or ({*values} == {CLEAR, "0"} and not on_black) else "0"
    return [{CLEAR: "0", "0": black}.get(x, x) for x in values]


def _one_plane(values: np.ndarray) -> np.ndarray:
    """Checks that a mask is [*space, 1], or a 2D image with three colour channels."""
    if values.ndim not in (3, 4) or not values.size or values.dtype.kind not in "biuf":
        raise CapsjaxError(f"it has {values.dtype} of shape {values.shape[:-1]}, and is no mask")
    if values.shape[-1] == 1 or (values.ndim == 3 and values.shape[-1] == 3):
        return values
    raise CapsjaxError(
        f"it has {values.shape[-1]} pages or channels, where a mask has one value for each pixel. "
        "Number the classes, and save a volume as NIfTI or .npy"
    )


def _distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Codes and distinct values of the pixels. It hashes, where `np.unique` would sort a volume."""
    import pandas as pd

    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise CapsjaxError("it has NaN or infinite values. Give those pixels a label to ignore")
    codes, numbers = map(np.asarray, pd.factorize(values[..., 0].ravel()))
    numbers = numbers[:, None]
    for channel in range(1, values.shape[-1]):
        own, levels = map(np.asarray, pd.factorize(values[..., channel].ravel()))
        codes, pairs = pd.factorize(codes * len(levels) + own)
        numbers = np.column_stack([numbers[pairs // len(levels)], levels[pairs % len(levels)]])
    return codes.reshape(values.shape[:-1]), numbers


def in_palette(values: list[str], colours: list[str], palette: Mapping[str, str]) -> list[str]:
    """A mask's values as the dataset names them: by the shared palette's numbers, or by colour.

    The palette starts with the background.
    """
    numbers = {colour: value for value, colour in palette.items()}
    if colours:
        return [numbers.get(y, x) if palette else y for x, y in zip(values, colours, strict=True)]
    # In a mask without a palette, 0 may be black or the palette's first number.
    shows_colours = any(x in numbers and x not in palette for x in values)
    if shows_colours or ({*values} <= {*numbers} and values != [*palette][:1]):
        return [numbers.get(x, x) for x in values]
    return values


def is_binary(to: CaseFormat) -> bool:
    """Whether the run has one foreground class, on black."""
    return len(to.mask_values) == 2 and [*filter(None, to.palette[:1]), to.mask_values[0]][0] == "0"


def with_foreground(to: CaseFormat, shown: Collection[str], config: DataConfig) -> CaseFormat:
    """A binary run's format for masks that show black and one other value, whichever it is."""
    ignored = stated(config, "ignore_label")
    if len(marks := {*shown} - {"0", ignored}) != 1 or (to.palette and ignored):
        return to
    return replace(to, mask_values=("0", *marks), palette=())


def classes_of(mask: Mask, to: CaseFormat, config: DataConfig) -> UInt8[np.ndarray, "*space"]:
    palette = {x: y for x, y in zip(to.mask_values, to.palette, strict=False) if y}
    known, ignored = {x: at for at, x in enumerate(to.mask_values)}, stated(config, "ignore_label")
    keeps_alpha = CLEAR in (*known, ignored)
    values = mask.values if keeps_alpha else without_alpha(mask.values, on_black=to.on_black)
    values = in_palette(values, mask.colours, palette)
    is_ignored = [ignored in x for x in zip(values, mask.colours or values, strict=True)]
    labels = [IGNORED if y else known.get(x) for x, y in zip(values, is_ignored, strict=True)]
    if new := [x for x, label in zip(values, labels, strict=True) if label is None]:
        advice = ["Mend it"]
        if is_binary(to) and not (to.palette and ignored):
            advice += ["set data.mask_threshold to the least foreground value"]
        if len(new) == 1 and not ignored:
            advice += [f"set data.ignore_label={new[0]}"]
        raise CapsjaxError(
            f"it has the value {first_few(new)}, and the training masks have only "
            f"{first_few(to.mask_values, 12)}. {', or '.join(advice)}"
        )
    return np.array(labels, np.uint8)[mask.codes]


def mask_ending(path: str, to: CaseFormat) -> str:
    if len(to.window) == 3:
        return ".npy" if path.lower().endswith(".npy") else ".nii.gz"
    return ".png" if _table(to).dtype.kind == "u" else ".tif"


def mask_file(mask: np.ndarray, scan: Scan, to: CaseFormat) -> bytes:
    """Encodes a mask as a file with the training masks' values. `mask` has the scan file's axes."""
    table, file = _table(to), io.BytesIO()
    if (source := scan.nifti) is not None:
        volume = type(source)(table[mask], source.affine, source.header, dtype=table.dtype)
        volume.header["cal_min"] = volume.header["cal_max"] = 0  # the scan's own display range
        return gzip.compress(volume.to_bytes(), 6, mtime=0)
    if mask.ndim == 3:
        np.save(file, table[mask])
        return file.getvalue()
    image = Image.fromarray(table[mask])
    if to.palette and image.mode == "L":
        palette = np.zeros((256, 3), np.uint8)
        palette[table] = [np.resize(numbers_of(x or "0"), 3) for x in to.palette]
        image.putpalette(palette.tobytes())
    image.save(file, "PNG" if table.dtype.kind == "u" else "TIFF")
    return file.getvalue()


def _table(to: CaseFormat) -> np.ndarray:
    """Each class's value, in the smallest type that holds them."""
    rows = [numbers_of(value) for value in to.mask_values]
    table = np.array([np.resize(x, 3) if max(map(len, rows)) > 1 else x[0] for x in rows])
    if CLEAR in to.mask_values:
        table = np.column_stack([table, [255 * (x != CLEAR) for x in to.mask_values]])
    fits = (x for x in (np.uint8, np.uint16) if np.array_equal(table.astype(int).astype(x), table))
    return table.astype(next(fits, np.float32))
