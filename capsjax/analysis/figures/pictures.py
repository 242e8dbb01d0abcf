"""Figures made of a run's images."""

from collections import Counter

import jax
import matplotlib as mpl
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from capsjax.analysis.figures.canvas import WRONG, escaped, panels, show_image, styled
from capsjax.analysis.layers import capsule_head, known_network
from capsjax.analysis.maps import over_pixels
from capsjax.analysis.study import Study
from capsjax.errors import NotApplicable
from capsjax.models.blueprint import Weights

_NUDGES = np.linspace(-0.25, 0.25, 5)  # Sabour et al.'s range, for a pose of length 1
_MOST_DIMENSIONS = 16
_LEAST_RATIO = 0.01  # of a coupling to the uniform one, for a logarithmic scale


@styled
def mistakes(study: Study) -> Figure:
    """The most confident wrong predictions. Each pair of classes comes once before any repeats."""
    if not len(study.mistakes):
        raise NotApplicable("The network makes no mistake on these images.")
    seen, turns = Counter(), []
    for row in study.mistakes:
        seen[pair := (study.split.labels[row], study.predictions[row])] += 1
        turns.append(seen[pair])
    rows = study.mistakes[np.sort(np.argsort(turns, kind="stable")[:18])]
    lines = -(-len(rows) // 6)
    figure, axes = panels(lines, 6, 2.25 * lines)
    for panel, row, pixels in zip(
        axes.flat, rows, study.pixels(study.split.take(rows)), strict=False
    ):
        label, prediction = (
            escaped(f"{study.class_names[x]} ({study.scores[row, x]:.2f})", 23, 2)
            for x in (study.split.labels[row], study.predictions[row])
        )
        show_image(panel, pixels / max(pixels.max(), 1 / 255))  # many mistakes are nearly black
        panel.set_title(label, size=8, pad=3)
        panel.set_xlabel(prediction, size=8, color=WRONG, labelpad=3)
    for panel in axes.flat[len(rows) :]:
        panel.set_axis_off()
    figure.get_layout_engine().set(hspace=0.1)
    return figure


@styled
def evidence(study: Study) -> Figure:
    """Where the evidence for each image's predicted class came from, on the image's own scale."""
    values = over_pixels(study.classifier, study.maps.evidence)
    largest = np.abs(values).max((1, 2), keepdims=True)
    ticks = {-1: "against", 0: "none", 1: "for"}
    return _overlaid(study, values / np.where(largest > 0, largest, 1), "evidence", ticks)


@styled
def couplings(study: Study) -> Figure:
    """How strongly each position's capsules are coupled to the predicted class."""
    head = capsule_head(study.classifier)
    if study.maps.couplings is None or not np.any(study.maps.inputs_differ):
        shared = head.method.shared_couplings
        reason = shared(head.classes.layer) if shared else "All inputs have the same couplings."
        raise NotApplicable(f"{reason} The evidence shows which parts decided an image's class.")
    values = over_pixels(study.classifier, np.log(np.maximum(study.maps.couplings, _LEAST_RATIO)))
    largest = float(np.abs(values).max()) or 1.0
    ratio = f"{np.exp(largest):.{1 if largest > 0.5 else 4}f}"
    ticks = {-1: f"÷ {ratio}", 0: "uniform", 1: f"× {ratio}"}
    return _overlaid(study, values / largest, "couplings", ticks)


def _overlaid(study: Study, values: np.ndarray, what: str, ticks: dict[int, str]) -> Figure:
    """Each image, and below it `values` from -1 to 1 in colour over its grey version."""
    colours = ScalarMappable(Normalize(-1, 1), mpl.colormaps["RdBu_r"])
    pixels = study.pixels(study.pictured)
    grey = pixels.mean(-1, keepdims=True)
    # Stretched, since many photographs are too dark to show through.
    grey = grey - grey.min((1, 2), keepdims=True)
    grey = grey / np.maximum(grey.max((1, 2), keepdims=True), 1 / 255)
    grey = np.ones_like(grey) if grey.shape[1] == 1 else grey  # a signal's would pass for evidence
    blended = colours.to_rgba(values.reshape(-1))[:, :3].reshape(*values.shape, 3) * (
        0.4 + 0.6 * grey
    )
    figure = _pairs(study, blended, np.asarray(study.maps.predictions), what)
    bar = figure.colorbar(colours, ax=figure.axes, aspect=14, shrink=0.75, pad=0.012)
    bar.set_ticks(list(ticks), labels=list(ticks.values()))
    return figure


def _pairs(study: Study, lower: np.ndarray, predictions: np.ndarray, what: str) -> Figure:
    """The pictured images under their labels, and `lower` over their predictions."""
    count, labels = len(lower), study.pictured.labels
    figure, axes = panels(2, count, 3.1, 1.2 + 1.1 * count)
    for place, pixels in enumerate(study.pixels(study.pictured)):
        label, prediction = labels[place], predictions[place]
        show_image(axes[0, place], pixels)
        show_image(axes[1, place], lower[place], as_curves=what == "reconstruction")
        axes[0, place].set_title(escaped(study.class_names[label], 16, 2), size=8, pad=3)
        colour = "black" if prediction == label else WRONG
        name = escaped(study.class_names[prediction], 16, 2)
        axes[1, place].set_xlabel(name, size=8, color=colour, labelpad=3)
    axes[0, 0].set_ylabel("image")
    axes[1, 0].set_ylabel(what)
    return figure


@styled
def reconstructions(study: Study) -> Figure:
    """What the decoder draws from each image's predicted class capsule."""
    poses, predictions = _class_poses(study)
    return _pairs(study, _decoded(study, poses, predictions), predictions, "reconstruction")


@styled
def pose_dimensions(study: Study) -> Figure:
    """One reconstruction, as each of the pose's first 16 dimensions is varied alone.

    This is Figure 4 of Sabour et al. (2017), with steps in proportion to the pose's length.
    """
    poses, predictions = _class_poses(study)
    contrast = study.pixels(study.pictured).std((1, 2, 3))
    image = np.argmax(contrast + (predictions == study.pictured.labels))  # the clearest right one
    poses, chosen = poses[image], predictions[image]
    directions = np.eye(poses.shape[-1], dtype=np.float32)[:_MOST_DIMENSIONS]
    steps = np.linalg.norm(poses[chosen]) * _NUDGES[:, None, None] * directions
    varied = poses + steps.reshape(-1, 1, poses.shape[-1])  # the decoder masks the other classes
    drawn = _decoded(study, varied.astype(np.float32), np.full(len(varied), chosen))
    drawn = np.pad(drawn, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=1)
    height, width = drawn.shape[1:3]
    mosaic = np.vstack(
        [np.hstack(row) for row in drawn.reshape(len(_NUDGES), -1, *drawn.shape[1:])]
    )

    figure, [[axes]] = panels(1, 1, 3.7, max(4, 1 + 9 * len(directions) / _MOST_DIMENSIONS))
    show_image(axes, mosaic)
    columns = np.arange(len(directions))
    axes.set_xticks((columns + 0.5) * width - 0.5, list(map(str, columns)))
    axes.set_yticks(
        (np.arange(len(_NUDGES)) + 0.5) * height - 0.5, [f"{x:+.1%}" if x else "0" for x in _NUDGES]
    )
    axes.tick_params(length=0)
    title = f"The pose of “{escaped(study.class_names[chosen])}”"
    axes.set(title=title, xlabel="dimension", ylabel="change, as a share of the pose's length")
    return figure


def _class_poses(study: Study) -> tuple[np.ndarray, np.ndarray]:
    """The pictured images' class poses, and their predicted classes."""
    if known_network(study.classifier).decoder is None:
        raise NotApplicable("This network has no decoder. model.decoder=true trains one.")
    predictions = study.classifier.predict(study.pictured.images[:])
    return np.asarray(predictions.poses), study.classifier.task.decide(predictions.scores)


def _decoded(study: Study, poses: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    def decode(weights: Weights, poses: jax.Array, chosen: jax.Array) -> jax.Array:
        decoder = study.classifier.blueprint.network(weights).decoder
        assert decoder is not None
        return decoder(poses, chosen)

    return np.asarray(jax.jit(decode)(study.classifier.weights, poses, chosen))
