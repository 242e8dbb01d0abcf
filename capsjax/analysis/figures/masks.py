"""A segmenter's masks, drawn over their images."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image

from capsjax.analysis.figures.canvas import escaped, panels, styled
from capsjax.analysis.study import Study
from capsjax.data.segmentation.cases import CASES, Case
from capsjax.data.segmentation.masks import IGNORED

_SHOWN = 6
_MOST_PIXELS = 256  # along a side
_CENTRED: Any = {"ha": "center", "va": "center", "size": 8}
_COLOURS = [to_rgba(f"C{(x + 9) % 10}", float(0 < x < IGNORED)) for x in range(IGNORED + 1)]
_PAINTS = np.rint(np.multiply(_COLOURS, 255)).astype(np.uint8)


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
        _draw(column, case, predicted, study.segmenter.format.spacing)
        column[0].set_title(escaped(study.short_name(row), 22), size=8)
        column[2].set_xlabel(f"Dice {study.dice[row]:.3f}", size=8)
    for panel, name in zip(axes[:, 0], ("image", "mask", "prediction"), strict=True):
        panel.set_ylabel(name)
    names = [escaped(name) for name in study.class_names[1:11]]
    patches = [Patch(color=colour) for colour in _COLOURS[1 : 1 + len(names)]]
    figure.legend(patches, names, loc="outside lower center", ncols=5)
    return figure


def _draw(
    column: list[Axes], case: Case, predicted: np.ndarray, spacing: tuple[float, ...]
) -> None:
    """Draws image, mask and prediction. A volume shows its last-axis slice with most foreground."""
    truth, values = case.mask, case.scan.values
    if truth.ndim == 3:
        at = (((truth > 0) | (predicted > 0)) & (truth != IGNORED)).sum((0, 1)).argmax()
        values = values[:, :, (2 * at + 1) * values.shape[2] // (2 * truth.shape[2])]
        truth, predicted = truth[..., at], predicted[..., at]
    height, width = -(-np.array(truth.shape) // -(-max(truth.shape) // _MOST_PIXELS))

    def averaged(pixels: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BOX))

    planes = np.moveaxis(values[..., : 3 if values.shape[-1] == 3 else 1], -1, 0)
    values = np.dstack([averaged(x.astype(np.float32)) for x in planes])
    low, high = np.percentile(values, [0.5, 99.5])
    pixels, aspect = ((values - low) / (high - low or 1)).clip(0, 1), spacing[0] / spacing[1]
    for panel, mask in zip(column, (0 * truth, truth, predicted), strict=True):
        paint = averaged(_PAINTS[mask]) / 255
        # The root keeps a thin structure visible, although it covers little of its pixel.
        shown = pixels + 0.5 * np.sqrt(paint[..., 3:]) * (paint[..., :3] - pixels)
        panel.imshow(np.rot90(shown, case.is_ras), aspect=1 / aspect if case.is_ras else aspect)
        panel.set(xticks=[], yticks=[])
        panel.spines[:].set_visible(False)
    for letter, place in (("A", (0.5, 0.94)), ("R", (0.95, 0.5))) if case.is_ras else ():
        column[0].annotate(letter, place, xycoords="axes fraction", color="gold", **_CENTRED)
