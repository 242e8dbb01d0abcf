"""Figures made of a run's images."""

from collections import Counter

import jax
import jax.numpy as jnp
import matplotlib as mpl
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from capsjax.analysis.figures.canvas import WRONG, captioned, escaped, panels, show_image, styled
from capsjax.analysis.layers import method_of
from capsjax.analysis.maps import over_pixels
from capsjax.analysis.study import Study
from capsjax.data import Split
from capsjax.data.labels import as_rows
from capsjax.errors import NotApplicable
from capsjax.models import Network
from capsjax.models.blueprint import Weights
from capsjax.models.decoder import Decoder

_NUDGES = np.linspace(-0.25, 0.25, 5)  # Sabour et al.'s range, for a pose of length 1
_MOST_DIMENSIONS = 16
_MOST_MISTAKES = 18
_MOST_DRAWINGS = 4  # reconstructions per image
_LEAST_RATIO = 0.01  # floor on coupling / uniform coupling, so that its logarithm is finite


@styled
def mistakes(study: Study) -> Figure:
    """The most confident mistakes. Each pair of classes appears once before any pair repeats."""
    if study.is_right.all():
        raise NotApplicable("The network makes no mistake on these images.")
    seen, turns = Counter(), []
    for row in study.mistakes:
        seen[pair := (study.split.labels[row].tobytes(), study.predictions[row].tobytes())] += 1
        turns.append(seen[pair])
    rows = study.mistakes[np.sort(np.argsort(turns, kind="stable")[:_MOST_MISTAKES])]
    pixels = study.pixels(study.split.take(rows))
    brightest = np.maximum(pixels.max((1, 2, 3), keepdims=True), 1 / 255)
    labels, predictions = (
        [f"{study.describe(x[row])} ({study.score_of(row, x[row]):.2f})" for row in rows]
        for x in (study.split.labels, study.predictions)
    )
    return captioned(pixels / brightest, labels, predictions)  # many mistakes are nearly black


@styled
def evidence(study: Study) -> Figure:
    """Where the evidence for each image's predicted class came from, normalised per image."""
    values = np.asarray(study.maps.evidence)
    if isinstance(study.classifier.blueprint.abstract, Network):
        values = over_pixels(study.classifier, values, study.maps.transforms)
    largest = np.abs(values).max((1, 2), keepdims=True)
    ticks = {-1: "against", 0: "none", 1: "for"}
    return _overlaid(study, values / np.where(largest > 0, largest, 1), "evidence", ticks)


@styled
def couplings(study: Study) -> Figure:
    """How strongly each position's capsules are coupled to the predicted class."""
    if study.maps.couplings is None:
        raise NotApplicable("This network routes no map of capsules to its classes.")
    if not np.any(study.maps.inputs_differ):
        network, reason = study.classifier.blueprint.abstract, "All inputs have the same couplings."
        if (method := method_of(network)) and method.shared_couplings:
            reason = method.shared_couplings(getattr(network, "head", network).classes.layer)
        raise NotApplicable(f"{reason} The evidence shows which parts decided an image's class.")
    ratios = np.maximum(study.maps.couplings, _LEAST_RATIO)
    values = over_pixels(study.classifier, np.log(ratios), study.maps.transforms)
    largest = float(np.abs(values).max()) or 1.0
    ratio = f"{np.exp(largest):.{1 if largest > 0.5 else 4}f}"
    ticks = {-1: f"÷ {ratio}", 0: "uniform", 1: f"× {ratio}"}
    return _overlaid(study, values / largest, "couplings", ticks)


def _overlaid(study: Study, values: np.ndarray, what: str, ticks: dict[int, str]) -> Figure:
    """Each image, and below it `values` from -1 to 1 in colour over its grey version."""
    colours = ScalarMappable(Normalize(-1, 1), mpl.colormaps["RdBu_r"])
    pixels = study.pixels(study.shown)
    grey = pixels.mean(-1, keepdims=True)
    # Stretch the contrast, since many photographs are too dark to show through.
    grey = grey - grey.min((1, 2), keepdims=True)
    grey = grey / np.maximum(grey.max((1, 2), keepdims=True), 1 / 255)
    # a signal's shading would look like evidence
    grey = np.ones_like(grey) if grey.shape[1] == 1 else grey
    blended = colours.to_rgba(values.reshape(-1))[:, :3].reshape(*values.shape, 3) * (
        0.4 + 0.6 * grey
    )
    figure = _below_images(study, blended[None], np.asarray(study.maps.predictions)[None], what)
    bar = figure.colorbar(colours, ax=figure.axes, aspect=14, shrink=0.75, pad=0.012)
    bar.set_ticks(list(ticks), labels=list(ticks.values()))
    return figure


def _below_images(study: Study, lower: np.ndarray, classes: np.ndarray, what: str) -> Figure:
    """A row of the shown images, then a row for each entry of `lower`, captioned by `classes`.

    A class of -1 leaves its place empty.
    """
    lines, count = lower.shape[:2]
    is_label = as_rows(study.shown.labels, len(study.class_names))
    figure, axes = panels(1 + lines, count, 1.55 * (1 + lines), 1.2 + 1.1 * count)
    for place, pixels in enumerate(study.pixels(study.shown)):
        show_image(axes[0, place], pixels)
        title = escaped(study.describe(study.shown.labels[place]), 16, 2)
        axes[0, place].set_title(title, size=8, pad=3)
        for line, chosen in enumerate(classes[:, place]):
            panel = axes[1 + line, place]
            if chosen < 0:
                panel.set_axis_off()
                continue
            show_image(panel, lower[line, place], as_curves=what == "reconstruction")
            colour = "black" if is_label[place, chosen] else WRONG
            name = escaped(study.class_names[chosen], 16, 2)
            panel.set_xlabel(name, size=8, color=colour, labelpad=3)
    axes[0, 0].set_ylabel("image")
    axes[1, 0].set_ylabel(what)
    return figure


@styled
def reconstructions(study: Study) -> Figure:
    """The decoder's reconstruction from each predicted class capsule, with the others masked."""
    poses, scores = _class_poses(study, study.shown)
    is_predicted = as_rows(study.classifier.task.decide(scores), len(study.class_names))
    lines = np.clip(is_predicted.sum(1).max(), 1, _MOST_DRAWINGS)
    ranked = np.argsort(-scores - 2 * is_predicted, axis=1, kind="stable")[:, :lines]
    drawn = np.stack([_decoded(study, poses, chosen) for chosen in ranked.T])
    classes = np.where(np.take_along_axis(is_predicted, ranked, 1), ranked, -1)
    return _below_images(study, study.pixels(study.shown, drawn), classes.T, "reconstruction")


@styled
def pose_dimensions(study: Study) -> Figure:
    """One reconstruction, as each of the pose's first 16 dimensions is varied alone.

    This is Figure 4 of Sabour et al. (2017), with steps in proportion to the pose's length.
    """
    poses, scores = _class_poses(study, study.split.take(np.array([study.clearest])))
    poses, chosen = poses[0], int(study.task.leading_class(jnp.asarray(scores))[0])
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


def _class_poses(study: Study, split: Split) -> tuple[np.ndarray, np.ndarray]:
    """The images' class poses, and their scores."""
    if not isinstance(getattr(study.classifier.blueprint.abstract, "decoder", None), Decoder):
        raise NotApplicable("This network lacks the decoder that model.decoder=true trains.")
    scores, poses = study.classifier.scores_and_poses(split)
    return np.asarray(poses), scores


def _decoded(study: Study, poses: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    def decode(weights: Weights, poses: jax.Array, chosen: jax.Array) -> jax.Array:
        return study.classifier.blueprint.network(weights).decoder(poses, chosen)

    return np.asarray(jax.jit(decode)(study.classifier.weights, poses, chosen))
