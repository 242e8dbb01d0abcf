"""The input format and mask values that a segmenter's run records."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from capsjax.data.images.formats import PictureFormat


@dataclass(frozen=True)
class CaseFormat(PictureFormat):
    """The network reads standardised windows of each image or volume.

    Attributes:
        window: the window's sides, of which the last two are `height` and `width`.
        spacing: the training data's median voxel size, to which inputs are resampled.
        shrink: the factor by which each axis is then downsampled.
        mean, deviation: the training data's; empty if each input is standardised on its own.
        floor: with those, a level of each channel that even the darkest training input exceeds.
        mask_values: each class's number or colour in a mask, such as "255" or "255,0,0".
        palette: the colours of those numbers, where the masks have a palette.
        voxel_order: that of the training files, such as "LAS"; "mixed" if theirs differ, and
            "arrays" if none has any. If it is empty, an array is taken as RAS.
        uninverts_masks: whether a mask that is only displayed inverted is read by its stored
            values. If not, the run's `mask_values` are the displayed ones.
        fills_markers: whether a value such as -9999 counts as missing, as NaN does.
        on_black: whether the masks' objects lie on opaque black, with transparent margins.
        modalities: how the names of the files that are a case's channels end, such as "t1".
    """

    window: tuple[int, ...] = ()
    spacing: tuple[float, ...] = ()
    shrink: tuple[float, ...] = ()
    mean: tuple[float, ...] = ()
    deviation: tuple[float, ...] = ()
    floor: tuple[float, ...] = ()
    mask_values: tuple[str, ...] = ()
    palette: tuple[str, ...] = ()
    voxel_order: str = ""
    uninverts_masks: bool = False
    fills_markers: bool = False
    on_black: bool = False
    modalities: tuple[str, ...] = ()

    @property
    def shape(self) -> Any:
        return (*self.window, self.channels)

    @property
    def is_signal(self) -> bool:
        return False

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32)


def format_from_json(saved: dict[str, Any]) -> PictureFormat:
    fields: Any = {key: tuple(x) if isinstance(x, list) else x for key, x in saved.items()}
    return (CaseFormat if "window" in saved else PictureFormat)(**fields)
