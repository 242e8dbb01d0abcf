"""Several settings in one figure."""

from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from capsjax.analysis import tables
from capsjax.analysis.comparison import Comparison, Variant
from capsjax.analysis.figures.canvas import chart, escaped, panels, styled
from capsjax.errors import NotApplicable

_CURVES = {
    "loss": "training loss",
    "accuracy": "training accuracy",
    "validation_accuracy": "validation accuracy",
    "test_accuracy": "test accuracy",
}
_MARKERS = "osD^vPX<>"  # nine, against ten colours, so that a pair is slow to repeat
_LEGEND_COLUMNS = 3


@styled
def compared_curves(comparison: Comparison) -> Figure:
    """Each setting's curves: the mean over its seeds, in a band from the least to the most."""
    logged = {key for run in comparison.runs for line in run.metrics for key in line}
    keys = [key for key in _CURVES if key in logged]
    if not keys:
        raise NotApplicable("The runs have no logs.")
    rows = 2 if len(keys) == 4 else 1
    figure, axes = panels(
        rows, len(keys) // rows, 3.1 * rows + _legend_height(comparison), sharex=True
    )
    for panel, key in zip(axes.flat, keys, strict=True):
        for place, variant in enumerate(comparison.variants):
            if values := _by_epoch(variant, key):
                epochs, seeds, style = list(values), list(values.values()), _style(place)
                every = -(-len(epochs) // 8)
                panel.plot(
                    epochs, list(map(np.mean, seeds)), markevery=every, ms=4, lw=1.2, **style
                )
                band = list(map(min, seeds)), list(map(max, seeds))
                panel.fill_between(epochs, *band, color=style["color"], alpha=0.15, lw=0)
        chart(panel, "epoch", _CURVES[key])
    axes[0, 0].set_xlim(left=0)
    _legend(figure, comparison)
    return figure


def _by_epoch(variant: Variant, key: str) -> dict[float, list[float]]:
    """The seeds' values, at the epochs where all that log `key` have one."""
    values = defaultdict(list)
    for run in variant.runs:
        for line in run.metrics:
            if key in line:
                values[line["epoch"]].append(line[key])
    seeds = max(map(len, values.values()), default=0)
    return {epoch: values[epoch] for epoch in sorted(values) if len(values[epoch]) == seeds}


@styled
def accuracy_against_flops(comparison: Comparison) -> Figure:
    """Accuracy, with its deviation over seeds, against cost (Everett et al. 2023, Figure 1)."""
    rows = list(tables.results(comparison))
    keys = [
        key
        for key in ("test_accuracy", "validation_accuracy")
        if any(x[key] is not None for x in rows)
    ]
    if not keys:
        raise NotApplicable("The runs have neither a test nor a validation split.")
    figure, axes = panels(1, len(keys), 3.4 + _legend_height(comparison), sharex=True, sharey=True)
    for panel, key in zip(axes.flat, keys, strict=True):
        for place, row in enumerate(rows):
            if row[key] is not None:
                point = row["flops"], row[key], row[f"{key}_sd"]
                panel.errorbar(*point, ms=7, capsize=3, alpha=0.85, **_style(place))
        if max(x["flops"] for x in rows) > 10 * min(x["flops"] for x in rows):
            panel.set_xscale("log")
            panel.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
            panel.xaxis.set_minor_formatter(NullFormatter())
        panel.xaxis.set_major_formatter(EngFormatter())
        chart(panel, "FLOPs (multiply-adds for one image)", _CURVES[key])
        panel.tick_params(labelleft=True)
    _legend(figure, comparison)
    return figure


def _style(place: int) -> dict[str, Any]:
    return {"color": f"C{place % 10}", "marker": _MARKERS[place % len(_MARKERS)]}


def _legend_height(comparison: Comparison) -> float:
    return 0.22 * -(-len(comparison.variants) // _LEGEND_COLUMNS)


def _legend(figure: Figure, comparison: Comparison) -> None:
    handles = [Line2D([], [], **_style(place)) for place in range(len(comparison.variants))]
    # The space keeps Matplotlib from hiding a name that starts with an underscore.
    names = [f" {escaped(variant.name, 40, 2)}" for variant in comparison.variants]
    figure.legend(handles, names, loc="outside upper center", ncols=_LEGEND_COLUMNS)
