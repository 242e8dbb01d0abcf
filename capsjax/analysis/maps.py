"""Where in an image a class's evidence and couplings lie."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy import ndimage

from capsjax.data.transforms.preprocessing import ImageBatch
from capsjax.errors import NotApplicable
from capsjax.models import Network, Output
from capsjax.models.architectures import Architecture
from capsjax.models.blueprint import Weights
from capsjax.models.heads import CapsuleHead
from capsjax.models.spatial_transformer import Transforms
from capsjax.models.wrappers import Wrapper
from capsjax.routing import agreement
from capsjax.runs.classifier import Classifier
from capsjax.tasks import Task

Cells = Float[Array | np.ndarray, "images height width"]


class Maps(NamedTuple):
    """What each position of the last capsule map contributes to an image's predicted class.

    Attributes:
        evidence: positive for the class, negative against it. Per pixel if the network is not a
            backbone with a head.
        couplings: the mean over capsule types, times n, so that 1 is uniform. None for pooling.
        inputs_differ: whether an image's input capsules have different couplings at all.
        transforms: the spatial transformer's, if any. Positions then refer to its output.
    """

    predictions: Int[Array | np.ndarray, " images"]
    evidence: Cells
    transforms: Transforms | None
    couplings: Cells | None = None
    inputs_differ: Array | np.ndarray | None = None


def measure_maps(classifier: Classifier, images: ImageBatch) -> Maps:
    if not isinstance(task := classifier.task, Task):
        raise NotApplicable(f"These maps need classes, and the run's task is {task.kind}.")

    def probe(weights: Weights, images: ImageBatch) -> Maps:
        output, rows = classifier.output(weights, images), jnp.arange(len(images))
        chosen = task.leading_class(output.scores)
        network, inputs = classifier.blueprint.network(weights), classifier.inputs(images)
        transformer = network.spatial_transformer if isinstance(network, Wrapper) else None
        transforms = None if transformer is None else transformer.transforms(inputs)
        maps = Maps(chosen, _evidence(network, inputs, output, chosen), transforms)
        *_, below, last = None, None, *output.capsules
        if below is None or last is None or last.couplings is None:
            return maps
        if below.activations.ndim != 4 or last.activations.shape != output.scores.shape:
            return maps
        ratios = last.couplings[rows, :, chosen].astype(jnp.float32) * output.scores.shape[-1]
        cells = ratios.reshape(below.activations.shape).mean(-1)
        return maps._replace(couplings=cells, inputs_differ=jnp.ptp(ratios, 1) > 1e-5)

    return classifier.map(jax.jit(probe), [images], len(images))


def _evidence(network: Any, inputs: Array, output: Output, chosen: Int[Array, " images"]) -> Cells:
    rows = jnp.arange(len(chosen))
    if not isinstance(network, Network):
        return _gradient_times_input(lambda x: network(x).logits[rows, chosen], inputs)
    if not isinstance(head := network.head, CapsuleHead):
        features = network.backbone(network.aligned(inputs))
        return _gradient_times_input(lambda x: head(x).logits[rows, chosen], features)
    last: Any = output.capsules[-2]
    if not head.method.sums_votes:
        capsules = (last.poses, last.activations)
        return _gradient_times_input(lambda x: head.classes(*x).activations[rows, chosen], capsules)
    # c_ij û_ij·v_j, which adds up over the inputs i to s_j·v_j.
    poses = jax.lax.collapse(last.poses, 1, 4).astype(jnp.float32)
    agreements = agreement(poses, head.classes.layer.weights[...], jnp.asarray(output.poses))
    terms = (output.routed[-1].couplings * agreements)[rows, :, chosen]
    return terms.reshape(last.activations.shape).sum(-1)


def _gradient_times_input(scores_of: Any, inputs: Any) -> Cells:
    """Gradient × input for each image's score, summed over all the values at each position."""
    gradients = jax.grad(lambda x: scores_of(x).sum())(inputs)
    products = jax.tree.map(lambda g, x: (g * x).astype(jnp.float32), gradients, inputs)
    return jnp.stack([x.sum(range(3, x.ndim)) for x in jax.tree.leaves(products)]).sum(0)


def over_pixels(
    classifier: Classifier, cells: Cells, transforms: Transforms | None = None, place: int = -2
) -> Float[np.ndarray, "images rows columns"]:
    """Puts each cell at the centre of its receptive field, and interpolates between them.

    The cells are the positions of capsule layer `place`, or of the backbone if there is none.
    """
    if cells[0].size == 1:
        raise NotApplicable(
            "The network's last map has one position, so there is nothing to draw. With a "
            "backbone, a larger data.image_size gives it more."
        )
    sides = classifier.preprocessing.network_shape[:2]
    first, step = _centres(classifier, cells.shape[1:], place)
    grids = [np.indices(sides)] * len(cells) if transforms is None else _moved(sides, transforms)
    drawn = []
    for one, grid in zip(cells, grids, strict=True):
        places = (grid - first) / step
        places[0] *= sides[0] > 1  # a signal's one row
        is_seen = ((grid > -1) & (grid < np.reshape(sides, (2, 1, 1)))).all(0)
        drawn.append(is_seen * ndimage.map_coordinates(one, places, order=1, mode="grid-constant"))
    return np.stack(drawn)


def _centres(classifier: Classifier, cells: tuple[int, ...], place: int) -> tuple[Any, Any]:
    """In pixels, the centre of the first cell's receptive field, and the stride."""
    network, shape = classifier.blueprint.abstract, classifier.preprocessing.network_shape
    if not isinstance(network, Network | Architecture):  # assume that the cells tile the image
        step = np.divide(shape[:2], cells)[:, None, None]
        return (step - 1) / 2, step
    is_whole = isinstance(network, Architecture)
    first, step = network.centres if is_whole else network.backbone.centres(shape[:2])
    for layer in classifier.layer_shapes[: place + 1 or None]:
        if window := layer.window:
            first = first + step * ((window.sides[-1] - 1) / 2 - window.paddings[-1])
            step = step * window.strides[-1]
    return first, step


def _moved(
    sides: tuple[int, int], transforms: Transforms
) -> Float[np.ndarray, "images 2 rows columns"]:
    """Where each pixel of an image lies in the spatial transformer's result."""
    linear, shift = np.split(np.asarray(transforms), [2], axis=-1)
    if sides[0] == 1:  # a signal's row is always at -1, and stays there
        shift = np.stack([shift[:, 0] * 0, shift[:, 1] - linear[:, 1, :1]], 1)
        linear = np.where([[False, False], [False, True]], linear, np.eye(2))
    grid = np.stack(np.meshgrid(*(np.linspace(-1, 1, side) for side in sides), indexing="ij"))
    moved = np.einsum("nij,njrc->nirc", np.linalg.pinv(linear), grid - shift[..., None])
    return (moved + 1) * (np.array(sides)[:, None, None] - 1) / 2
