"""How far the predictions of a task without classes are from their targets."""

import numpy as np
from matplotlib.figure import Figure

from capsjax.analysis.figures.canvas import (
    WIDTH,
    captioned,
    chart,
    escaped,
    panels,
    show_image,
    styled,
)
from capsjax.analysis.study import Study
from capsjax.errors import NotApplicable
from capsjax.tasks import Reconstruction, Regression

_MOST_NUMBERS, _COLUMNS = 9, 3
_MOST_POINTS = 2000
_SHOWN = 6  # images in a row


@styled
def predicted_values(study: Study) -> Figure:
    """Predictions against targets, for each of the first nine regression outputs."""
    if not isinstance(study.classifier.task, Regression):
        raise NotApplicable("This run predicts no numbers.")
    names, every = study.class_names[:_MOST_NUMBERS], -(-len(study.split) // _MOST_POINTS)
    targets, values = (
        x.reshape(len(x), -1)[::every].T for x in (study.split.labels, study.predictions)
    )
    lines, columns = -(-len(names) // _COLUMNS), min(len(names), _COLUMNS)
    figure, axes = panels(lines, columns, 3.3 * lines, min(WIDTH, 3.8 * columns))
    for panel, name, target, value in zip(axes.flat, names, targets, values, strict=False):
        panel.plot(*[[target.min(), target.max()]] * 2, color="0.4", lw=1, ls=":")
        panel.scatter(target, value, 8, alpha=0.5, lw=0)
        chart(panel, "target", "prediction")
        panel.set_title(escaped(name))
    for panel in axes.flat[len(names) :]:
        panel.set_axis_off()
    return figure


@styled
def largest_errors(study: Study) -> Figure:
    """The images with the largest errors, each with its prediction below it."""
    rows = study.mistakes[:_SHOWN]
    if isinstance(study.classifier.task, Reconstruction):
        return _with_drawings(study, rows)
    split = study.split.take(rows)
    targets, values = ([*map(study.describe, x)] for x in (split.labels, study.predictions[rows]))
    return captioned(study.pixels(split), targets, values)


@styled
def drawings(study: Study) -> Figure:
    """A few random images, each above its reconstruction."""
    if not isinstance(study.classifier.task, Reconstruction):
        raise NotApplicable("This run's task is not reconstruction.")
    return _with_drawings(study, study.sample_rows[:_SHOWN])


def _with_drawings(study: Study, rows: np.ndarray) -> Figure:
    split = study.split.take(rows)
    drawn = study.classifier.results([split.images], len(split))[2]["reconstructions"]
    figure, axes = panels(2, len(rows), 3.6, 1 + 1.5 * len(rows))
    drawn = study.pixels(split, drawn)
    for place, pixels in enumerate(study.pixels(split)):
        show_image(axes[0, place], pixels)
        show_image(axes[1, place], drawn[place])
        axes[1, place].set_xlabel(f"{study.scores[rows[place]]:.3g}", size=8)
    axes[0, 0].set_ylabel("image")
    axes[1, 0].set_ylabel("reconstruction")
    return figure
