"""One run's curves and matrices."""

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from capsjax.analysis import tables, warps
from capsjax.analysis.figures.canvas import WIDTH, chart, escaped, panels, styled
from capsjax.analysis.study import Study
from capsjax.errors import NotApplicable
from capsjax.runs.metrics import read_metrics

_MOST_CLASSES = 50
_MOST_LAYERS = 3
_PREFIXES = {"training": "", "validation": "validation_", "test": "test_"}
_CHANGES = {
    "rotation": "rotation (degrees, anticlockwise)",
    "shift": "diagonal shift (share of the side)",
    "scale": "scale",
}


@styled
def curves(study: Study) -> Figure:
    """The loss and the main metric by epoch, on the training batches and on held-out data."""
    lines = read_metrics(study.classifier.folder)
    if not lines:
        raise NotApplicable("The run has logged nothing yet.")
    quantities = ["loss", *list(study.classifier.task.goals)[:1]]
    figure, axes = panels(1, len(quantities), 3.2)
    for panel, quantity in zip(axes[0], quantities, strict=True):
        for place, (name, prefix) in enumerate(_PREFIXES.items()):
            key = prefix + quantity
            if points := [(line["epoch"], line[key]) for line in lines if key in line]:
                marker = "o" if len(points) <= (40 if prefix else 1) else None
                panel.plot(
                    *np.transpose(points), color=f"C{place}", marker=marker, ms=4, label=name
                )
        if loaded := [x["epoch"] for x in lines if x["step"] == study.classifier.step]:
            panel.axvline(loaded[0], color="0.4", lw=1, ls=":", label="checkpoint used")
        chart(panel, "epoch", quantity)
        panel.set_xlim(left=0)
    axes[0, 0].set_ylim(bottom=min(0, *(line.get("loss", 0) for line in lines)))
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


@styled
def confusion(study: Study) -> Figure:
    """The confusion matrix. With over 50 classes, it shows the 50 involved in most mistakes."""
    if study.has_several_labels:
        raise NotApplicable("With several labels, no class is taken for one other.")
    counts = study.evaluation.confusion
    errors = counts.sum(0) + counts.sum(1) - 2 * counts.diagonal()
    shown = np.sort(np.argsort(-errors, kind="stable")[:_MOST_CLASSES])
    shares = (counts / np.maximum(counts.sum(1, keepdims=True), 1))[np.ix_(shown, shown)]
    side = min(WIDTH, 3.4 + 0.3 * len(shown))
    figure, [[axes]] = panels(1, 1, side, min(WIDTH, side + 1))
    # A square-root scale makes rare mistakes visible beside a strong diagonal.
    image = axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 1), interpolation="none")
    room = 72 * side / len(shown)  # the font size at which one digit would fill a cell
    for row, column in np.argwhere(shares):
        colour = "white" if shares[row, column] > 0.4 else "black"
        count = str(counts[shown[row], shown[column]])
        size = min(9, room / max(2.4, len(count)))
        axes.text(
            column, row, count, color=colour, size=size, ha="center", va="center", in_layout=False
        )
    names, places = [escaped(study.class_names[x]) for x in shown], np.arange(len(shown))
    axes.set_yticks(places, names)
    axes.set_xticks(places, names, rotation=60, ha="right", va="center", rotation_mode="anchor")
    axes.tick_params(labelsize=9 if len(shown) <= 25 else 7.5, length=2)
    axes.hlines(places[1:] - 0.5, -0.5, len(shown) - 0.5, color="0.88", lw=0.4)
    axes.vlines(places[1:] - 0.5, -0.5, len(shown) - 0.5, color="0.88", lw=0.4)
    axes.spines[:].set_visible(True)
    axes.set(xlabel="prediction", ylabel="label")
    if len(shown) < len(counts):
        axes.set_title(f"The {len(shown)} of {len(counts):,} classes with the most mistakes")
    bar = {"ticks": [0, 0.05, 0.25, 0.5, 1], "format": PercentFormatter(1), "aspect": 30}
    figure.colorbar(
        image, label="share of the label's images", location="top", shrink=0.5, pad=0.01, **bar
    )
    return figure


@styled
def reliability(study: Study) -> Figure:
    """The reliability diagram: observed frequency against probability. Area shows the count."""
    probability, frequency, claims = np.transpose(tables.reliability(study).rows)
    figure, [[axes]] = panels(1, 1, 3.6, 4.2)
    axes.plot([0, 1], [0, 1], color="0.4", lw=1, ls=":")
    axes.scatter(probability, frequency, 12 + 200 * claims / claims.max(), clip_on=False)
    chart(axes, "claimed probability", "share that came true")
    error = study.evaluation.calibration_error
    axes.set(xlim=(0, 1), ylim=(0, 1), title=f"Expected calibration error {error:.3f}")
    return figure


@styled
def activations(study: Study) -> Figure:
    """Each capsule type's mean activation by class (Everett et al. 2023, Figure 5).

    It shows the first 50 classes. In a deep network it shows the primary and last two layers.
    """
    # Skip layers whose activations are constant, as with Heinsen's normalised poses.
    layers = [(name, x) for name, x in study.activations.items() if np.ptp(x) > 0.01 * x.max()]
    if not layers:
        raise NotApplicable("Every capsule has the same activation on every image.")
    layers = [layers[0], *layers[1:][1 - _MOST_LAYERS :]]
    if not (present := list(study.members)):
        raise NotApplicable("No image has a label.")
    shown = present[:_MOST_CLASSES]
    width = min(WIDTH, 2.5 + sum(max(2.5, 0.25 * values.shape[1]) for _, values in layers))
    height = 1.6 + len(shown) * (0.24 if len(shown) <= 25 else 0.15)
    figure, axes = panels(1, len(layers), height, width, sharey=True)
    for panel, (name, values) in zip(axes[0], layers, strict=True):
        means = np.stack([values[study.members[label]].mean(0) for label in shown])
        image = panel.imshow(means, cmap="viridis", aspect="auto", interpolation="none")
        panel.set(title=f"{name} layer", xlabel="capsule type")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        bar = {"location": "bottom", "pad": 0.01, "ticks": MaxNLocator(4)}
        figure.colorbar(image, label="mean activation", **bar)
    axes[0, 0].set_yticks(range(len(shown)), [escaped(study.class_names[x]) for x in shown])
    axes[0, 0].tick_params("y", labelsize=9 if len(shown) <= 25 else 7.5)
    if len(shown) < len(present):
        axes[0, 0].set_ylabel(f"the first {len(shown)} of {len(present):,} classes")
    return figure


@styled
def robustness(study: Study) -> Figure:
    """The sample's accuracy as its images are rotated, shifted and scaled."""
    figure, axes = panels(1, len(study.robustness), 2.8, sharey=True)
    for panel, (change, accuracy) in zip(axes[0], study.robustness.items(), strict=True):
        panel.plot(list(accuracy), list(accuracy.values()), marker="o", ms=4, clip_on=False)
        panel.axvline(warps.UNCHANGED[change], color="0.4", lw=1, ls=":")
        chart(panel, _CHANGES[change], "accuracy")
        panel.set(xticks=list(accuracy), ylim=(0, 1))
        panel.label_outer()
    return figure


@styled
def viewpoints(study: Study) -> Figure:
    """Accuracy by the camera's viewpoint, where the data records it."""
    rows = list(tables.viewpoints(study))
    angles = list(dict.fromkeys(row["angle"] for row in rows))
    figure, axes = panels(1, len(angles), 2.8, sharey=True)
    for panel, angle in zip(axes[0], angles, strict=True):
        own = [row for row in rows if row["angle"] == angle]
        places, accuracies = ([row[key] for row in own] for key in ("degrees", "accuracy"))
        if is_named := isinstance(places[0], str):
            panel.set_xticks(range(len(own)), [escaped(x, 16) for x in places], rotation=90)
            places = [*range(len(own))]
        panel.plot(places, accuracies, "o" if is_named else "o-", ms=4)
        chart(panel, angle if is_named else f"{angle} (degrees)", "accuracy")
        panel.label_outer()
    return figure
