"""Several settings in one figure."""

import statistics
from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Annotation
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from capsjax.analysis import tables
from capsjax.analysis.comparison import Comparison, Variant
from capsjax.analysis.figures.canvas import chart, escaped, panels, styled
from capsjax.errors import NotApplicable

_MARKERS = "osD^vPX<>"  # nine markers and ten colours, so combinations rarely repeat
_LEGEND_COLUMNS = 3
_LINE = 11  # points between stacked labels
# a setting with a larger setback, or further behind the others, may fall off the axis
_ERRATIC = 0.1

Curve = dict[float, list[float]]


@styled
def compared_curves(comparison: Comparison) -> Figure:
    """Each setting's curves: the mean over its seeds, in a band from minimum to maximum."""
    logged = {key for run in comparison.runs for line in run.metrics for key in line}
    name, goals = comparison.figures[0], comparison.runs[0].record.targets.goals
    keys = dict.fromkeys(["loss", name, f"validation_{name}", f"test_{name}"])
    keys = [key for key in keys if key in logged]
    if not keys:
        raise NotApplicable("The runs have no logs.")
    rows = 2 if len(keys) == 4 else 1
    figure, axes = panels(
        rows, len(keys) // rows, 3.1 * rows + _legend_height(comparison), sharex=True
    )
    for panel, key in zip(axes.flat, keys, strict=True):
        curves = [_by_epoch(variant, key) for variant in comparison.variants]
        _draw_curves(panel, curves, rises="loss" not in key and goals.get(name, 1) > 0)
        chart(panel, "epoch", _label(key))
    axes[0, 0].set_xlim(left=0)
    _legend(figure, comparison)
    return figure


def _label(key: str) -> str:
    return key.replace("_", " ") if key.startswith(("validation_", "test_")) else f"training {key}"


def _draw_curves(panel: Axes, variants: list[Curve], *, rises: bool) -> None:
    """Plots the curves. The y-axis covers only the last value of an erratic setting."""
    drawn = {place: curve for place, curve in enumerate(variants) if curve}
    setbacks = {place: _setback(curve, rises=rises) for place, curve in drawn.items()}
    limit = max(_ERRATIC, 3 * statistics.median_low(setbacks.values() or [0]))
    shown = []
    for place, curve in drawn.items():
        epochs, seeds, style = list(curve), list(curve.values()), _style(place)
        means, every = list(map(np.mean, seeds)), -(-len(epochs) // 8)
        if setbacks[place] > limit:
            panel.plot(epochs, means, markevery=every, ms=4, lw=0.8, ls=":", zorder=1, **style)
            shown.append(means[-1])
        else:
            panel.plot(epochs, means, markevery=every, ms=4, lw=1.2, **style)
            band = list(map(min, seeds)), list(map(max, seeds))
            panel.fill_between(epochs, *band, color=style["color"], alpha=0.15, lw=0)
            shown += [*band[0], *band[1]]
    _span(panel, shown)


def _setback(curve: Curve, *, rises: bool) -> float:
    """How far the worst seed falls back from its best so far, as a share of the largest value."""
    values = np.array(list(curve.values())) * (1 if rises else -1)
    return float((np.maximum.accumulate(values) - values).max() / (np.abs(values).max() or 1))


def _span(panel: Axes, values: list[float]) -> None:
    if values and (margin := 0.05 * (max(values) - min(values))):
        panel.set_ylim(min(values) - margin, max(values) + margin)


def _by_epoch(variant: Variant, key: str) -> Curve:
    """The seeds' values of `key`, at the epochs where every seed that logs it has a value."""
    values = defaultdict(list)
    for run in variant.runs:
        for line in run.metrics:
            if key in line:
                values[line["epoch"]].append(line[key])
    seeds = max(map(len, values.values()), default=0)
    return {epoch: values[epoch] for epoch in sorted(values) if len(values[epoch]) == seeds}


@styled
def accuracy_against_flops(comparison: Comparison) -> Figure:
    """The main metric and its deviation, against FLOPs (Everett et al. 2023, Figure 1)."""
    rows, name = list(tables.results(comparison)), comparison.figures[0]
    keys = [f"test_{name}", f"validation_{name}"]
    keys = [key for key in keys if any(row[key] is not None for row in rows)]
    if not keys:
        raise NotApplicable("The runs have neither a test nor a validation split.")
    figure, axes = panels(1, len(keys), 3.4 + _legend_height(comparison), sharex=True, sharey=True)
    points: Any = [(x[k], x[f"{k}_sd"] or 0) for x in rows for k in keys if x[k] is not None]
    floor = _span_points(axes[0, 0], points) if len(rows) > 2 and name == "accuracy" else -np.inf
    labels = []
    for panel, key in zip(axes.flat, keys, strict=True):
        for place, row in enumerate(rows):
            if row[key] is not None and row[key] < floor:
                panel.plot(row["flops"], floor, ms=7, clip_on=False, **_style(place))
                offset: Any = {"xytext": (6, 4), "textcoords": "offset points", "size": 8}
                text, color = f"↓ {row[key]:.1%}", _style(place)["color"]
                label = panel.annotate(text, (row["flops"], floor), color=color, **offset)
                labels.append((row[key], label))
            elif row[key] is not None:
                point = row["flops"], row[key], row[f"{key}_sd"]
                panel.errorbar(*point, ms=7, capsize=3, alpha=0.85, **_style(place))
        if max(x["flops"] for x in rows) > 10 * min(x["flops"] for x in rows):
            panel.set_xscale("log")
            panel.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
            panel.xaxis.set_minor_formatter(NullFormatter())
        panel.xaxis.set_major_formatter(EngFormatter())
        chart(panel, "FLOPs (multiply-adds for one image)", _label(key))
        panel.tick_params(labelleft=True)
    _legend(figure, comparison)
    _stack(figure, [label for _, label in sorted(labels, key=lambda pair: pair[0])])
    return figure


def _stack(figure: Figure, labels: list[Annotation]) -> None:
    """Raises each label, a line at a time, until it is clear of those before it."""
    if len(labels) > 1:
        figure.draw_without_rendering()  # which settles the layout
    for count, label in enumerate(labels):
        taken = [other.get_window_extent().padded(1) for other in labels[:count]]
        while taken and label.get_window_extent().count_overlaps(taken):
            label.xyann = (label.xyann[0], label.xyann[1] + _LINE)


def _span_points(panel: Axes, points: list[tuple[float, float]]) -> float:
    """Sets the y-axis, ignoring very low means and long error bars. Returns its lower limit."""
    means, deviations = zip(*points, strict=True)
    usual, longest = statistics.median_high(means), 3 * statistics.median_low(deviations)
    kept = [(mean, min(sd, longest)) for mean, sd in points if mean >= usual - _ERRATIC]
    ends = [mean + side * deviation for mean, deviation in kept for side in (-1, 1)]
    if min(ends) == max(ends):
        return -np.inf
    _span(panel, ends)
    return panel.get_ylim()[0]


def _style(place: int) -> dict[str, Any]:
    return {"color": f"C{place % 10}", "marker": _MARKERS[place % len(_MARKERS)]}


def _legend_height(comparison: Comparison) -> float:
    return 0.22 * -(-len(comparison.variants) // _LEGEND_COLUMNS)


def _legend(figure: Figure, comparison: Comparison) -> None:
    handles = [Line2D([], [], **_style(place)) for place in range(len(comparison.variants))]
    # The space keeps Matplotlib from hiding a name that starts with an underscore.
    names = [f" {escaped(variant.name, 40, 2)}" for variant in comparison.variants]
    figure.legend(handles, names, loc="outside upper center", ncols=_LEGEND_COLUMNS)
