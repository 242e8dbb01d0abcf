"""A segmenter's masks, drawn over their images."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from capsjax.analysis.figures.canvas import escaped, panels, styled
from capsjax.analysis.study import Study
from capsjax.data.segmentation.cases import CASES, Case
from capsjax.data.segmentation.masks import IGNORED

_SHOWN = 6
_MOST_PIXELS = 256  # along a side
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
        _draw(column, case, predicted, study.segmenter.format.spacing)
        name = str(study.split.name_of(row)).rpartition("/")[2]
        column[0].set_title(escaped(name, 22), size=8)
        column[2].set_xlabel(f"Dice {study.dice[row]:.3f}", size=8)
    for panel, name in zip(axes[:, 0], ("image", "mask", "prediction"), strict=True):
        panel.set_ylabel(name)
    names = [escaped(name) for name in study.class_names[1:11]]
    patches = [Patch(color=tuple(colour)) for colour in _COLOURS[1 : 1 + len(names)]]
    figure.legend(patches, names, loc="outside lower center", ncols=5)
    return figure


def _draw(
    column: list[Axes], case: Case, predicted: np.ndarray, spacing: tuple[float, ...]
) -> None:
    """Draws image, mask and prediction. A volume shows its last-axis slice with most foreground."""
    truth, sides = case.mask, case.mask.shape
    places = [np.arange(0, side, -(-max(sides[:2]) // _MOST_PIXELS)) for side in sides[:2]]
    if truth.ndim == 3:
        marked = ((truth > 0) | (predicted > 0)) & (truth != IGNORED)
        places.append(np.array([marked.sum((0, 1)).argmax()]))
    grid = zip(places, sides, case.scan.values.shape, strict=False)
    values = case.scan.values[np.ix_(*((2 * x + 1) * size // (2 * own) for x, own, size in grid))]
    values = values.reshape(*values.shape[:2], -1).astype(float)
    values = values if values.shape[-1] == 3 else np.repeat(values[..., :1], 3, -1)
    low, high = np.percentile(values, [0.5, 99.5])
    pixels = ((values - low) / (high - low or 1)).clip(0, 1)
    for panel, mask in zip(column, (0 * truth, truth, predicted), strict=True):
        labels = mask[np.ix_(*places)].reshape(values.shape[:2])
        opacity = 0.5 * ((labels > 0) & (labels != IGNORED))[..., None]
        shown = pixels + opacity * (_COLOURS[labels] - pixels)
        panel.imshow(shown, interpolation="none", aspect=spacing[0] / spacing[1])
        panel.set(xticks=[], yticks=[])
        panel.spines[:].set_visible(False)
