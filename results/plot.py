"""The README's plot: accuracy against training time on a CPU, beside the papers' figures."""

import statistics
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from capsjax.analysis.figures.canvas import panels, styled
from results.papers import DATASET_TITLES, HOLLOSI, PROTOCAPS
from results.recording import Result

PLOT = Path(__file__).parents[1] / "docs" / "images" / "accuracy.png"

_LABELS = {
    "gtsrb": {
        "gtsrb_fast": "gtsrb_fast",
        "gtsrb_best": "gtsrb_best",
        "hollosi_gtsrb_modified": "Hollósi et al.'s recipe",
    },
    "fashion_mnist": {
        "fashion_mnist_fast": "fashion_mnist_fast",
        "everett_fashion_mnist_protocaps": "ProtoCaps, shortened",
    },
    "mnist": {"mnist_fast": "mnist_fast", "everett_mnist_protocaps": "ProtoCaps, shortened"},
    "cifar10": {"cifar10_fast": "cifar10_fast"},
}
_LABELLED_BELOW = {"gtsrb_fast"}  # beside its point, the label would overprint a neighbour's
_PAPERS = {"Hollósi et al.": (HOLLOSI, "modified"), "ProtoCaps": (PROTOCAPS, "protocaps")}


@styled
def accuracy_against_time(results: Mapping[str, Result]) -> Figure:
    figure, axes = panels(2, 2, 4.8, 8.0)
    for panel, (dataset, labels) in zip(axes.flat, _LABELS.items(), strict=True):
        longest = 0.0
        for name, label in labels.items():
            (runs,) = results[name]["variants"].values()
            minutes = statistics.mean(run["train_seconds"] for run in runs) / 60
            percent = 100 * statistics.mean(run["test_accuracy"] for run in runs)
            panel.plot(minutes, percent, "o", color="C0")
            offset = (2, -14) if name in _LABELLED_BELOW else (6, -3)
            panel.annotate(label, (minutes, percent), offset, textcoords="offset points")
            longest = max(longest, minutes)
        for paper, (figures, method) in _PAPERS.items():
            if (published := figures.get((dataset, method))) is not None:
                panel.axhline(published, color="grey", linestyle="--", linewidth=1)
                panel.annotate(
                    f"{paper}, published: {published:g}%",
                    (0, published),
                    (4, 3),
                    textcoords="offset points",
                    color="grey",
                )
        panel.margins(y=0.2)
        panel.set(title=DATASET_TITLES[dataset], xlim=(0, 2 * longest))
    figure.supxlabel("minutes of training on one or two cores", fontsize="medium")
    figure.supylabel("test accuracy, %", fontsize="medium")
    return figure
