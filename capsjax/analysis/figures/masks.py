"""A segmenter's masks, drawn over their images."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image
from scipy import ndimage

from capsjax.analysis.figures.canvas import escaped, panels, styled
from capsjax.analysis.study import Study
from capsjax.data.segmentation.cases import CASES, Case
from capsjax.data.segmentation.formats import CaseFormat
from capsjax.data.segmentation.masks import IGNORED
from capsjax.data.segmentation.scans import ARRAYS

_SHOWN = 6
_MOST_PIXELS = 256  # along a side
_AVERAGE = Image.Resampling.BOX
_CENTRED: Any = {"ha": "center", "va": "center", "size": 8}
_COLOURS = np.array([to_rgb(f"C{(label + 9) % 10}") for label in range(IGNORED + 1)])


@styled
def overlays(study: Study) -> Figure:
    """A few cases drawn at random, each with its mask and its prediction."""
    return _cases(study, study.sample_rows[:_SHOWN])


@styled
def worst_cases(study: Study) -> Figure:
    """The cases with the lowest Dice, each with its mask and its prediction."""
    return _cases(study, study.dice.argsort(kind="stable")[:_SHOWN])


def _cases(study: Study, rows: np.ndarray) -> Figure:
    cases = study.split.attributes[CASES][rows]
    masks = study.segmenter.masks(case.scan for case in cases)
    figure, axes = panels(3, len(rows), 5.6, max(1 + 1.5 * len(rows), 5))
    for column, row, case, predicted in zip(axes.T, rows, cases, masks, strict=True):
        _draw(column, case, predicted, study.segmenter.format)
        name = str(study.split.name_of(row)).rpartition("/")[2]
        column[0].set_title(escaped(name, 22), size=8)
        column[2].set_xlabel(f"Dice {study.dice[row]:.3f}", size=8)
    for panel, name in zip(axes[:, 0], ("image", "mask", "prediction"), strict=True):
        panel.set_ylabel(name)
    names = [escaped(name) for name in study.class_names[1:11]]
    patches = [Patch(color=tuple(colour)) for colour in _COLOURS[1 : 1 + len(names)]]
    figure.legend(patches, names, loc="outside lower center", ncols=5)
    return figure


def _draw(column: list[Axes], case: Case, predicted: np.ndarray, to: CaseFormat) -> None:
    """Draws image, mask and prediction. A volume shows its last-axis slice with most foreground."""
    truth, values = np.where(case.mask == IGNORED, 0, case.mask), case.scan.values
    if truth.ndim == 3:
        at = ((truth > 0) | ((predicted > 0) & (case.mask != IGNORED))).sum((0, 1)).argmax()
        values = values[:, :, (2 * at + 1) * values.shape[2] // (2 * truth.shape[2])]
        truth, predicted = truth[..., at], predicted[..., at]
    step = -(-max(truth.shape) // _MOST_PIXELS)
    # A block shows any class that it holds, so that thin structures stay visible.
    masks = [ndimage.maximum_filter(x, step)[::step, ::step] for x in (truth, predicted)]
    planes = np.moveaxis(values[..., : 3 if values.shape[-1] == 3 else 1], -1, 0)
    size = masks[0].shape[::-1]
    images = (Image.fromarray(x.astype(np.float32)).resize(size, _AVERAGE) for x in planes)
    values = np.dstack([*map(np.asarray, images)])
    low, high = np.percentile(values, [0.5, 99.5])
    pixels = ((values - low) / (high - low or 1)).clip(0, 1)
    is_ras, aspect = to.voxel_order not in ("", ARRAYS), to.spacing[0] / to.spacing[1]
    for panel, labels in zip(column, (0 * masks[0], *masks), strict=True):
        shown = pixels + 0.5 * (labels > 0)[..., None] * (_COLOURS[labels] - pixels)
        panel.imshow(np.rot90(shown) if is_ras else shown, aspect=1 / aspect if is_ras else aspect)
        panel.set(xticks=[], yticks=[])
        panel.spines[:].set_visible(False)
    for letter, place in (("A", (0.5, 0.94)), ("R", (0.95, 0.5))) if is_ras else ():
        column[0].annotate(letter, place, xycoords="axes fraction", color="gold", **_CENTRED)
