"""Where in an image a class's evidence and couplings lie."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy import ndimage

from capsjax.analysis.layers import known_network
from capsjax.data.transforms.preprocessing import ImageBatch
from capsjax.errors import NotApplicable
from capsjax.models.blueprint import Weights
from capsjax.models.heads import CapsuleHead, Capsules
from capsjax.models.spatial_transformer import Transforms
from capsjax.routing import agreement
from capsjax.runs.classifier import Classifier

Cells = Float[Array | np.ndarray, "images height width"]


class Maps(NamedTuple):
    """What each position of the last map of capsules gives to an image's predicted class.

    Attributes:
        evidence: positive for the class, negative against it.
        couplings: the mean over capsule types, times n, so that 1 is uniform. None for pooling.
        inputs_differ: whether an image's input capsules have different couplings at all.
        transforms: those of a spatial transformer, whose result the positions are in.
    """

    predictions: Int[Array | np.ndarray, " images"]
    evidence: Cells
    couplings: Cells | None = None
    inputs_differ: Array | np.ndarray | None = None
    transforms: Transforms | None = None


def measure_maps(classifier: Classifier, images: ImageBatch) -> Maps:
    known_network(classifier)

    def probe(weights: Weights, images: ImageBatch) -> Maps:
        network = classifier.blueprint.network(weights)
        inputs = classifier.inputs(images)
        transformer = network.spatial_transformer
        transforms = None if transformer is None else transformer.transforms(inputs)
        features = network.backbone(network.aligned(inputs))
        output = network.head(features, exclusive=network.most_labels == 1)
        # The maps are of one view, but must explain the class that `predict` gives.
        scores = network(inputs).scores if network.test_flip else output.scores
        chosen, rows = classifier.task.leading_class(scores), jnp.arange(len(images))
        if not isinstance(network.head, CapsuleHead):
            evidence = _gradient_times_input(
                lambda x: network.head(x).logits[rows, chosen], features
            )
            return Maps(chosen, evidence, transforms=transforms)

        last: Any = (output.primary, *output.routed)[-2]
        capsules, classes = Capsules(last.poses, last.activations), network.head.classes
        couplings = output.routed[-1].couplings[rows, :, chosen].astype(jnp.float32)
        couplings = couplings.reshape(capsules.activations.shape)
        if has_exact_evidence(classifier):
            # c_ij û_ij·v_j, which adds up over the inputs i to s_j·v_j.
            poses = jax.lax.collapse(capsules.poses, 1, 4).astype(jnp.float32)
            agreements = agreement(poses, classes.layer.weights[...], jnp.asarray(output.poses))
            evidence = (couplings * agreements[rows, :, chosen].reshape(couplings.shape)).sum(-1)
        else:
            evidence = _gradient_times_input(
                lambda x: classes(*x).activations[rows, chosen], capsules
            )
        ratios = couplings * output.scores.shape[-1]
        differ = jnp.ptp(ratios, (1, 2, 3)) > 1e-5
        return Maps(chosen, evidence, ratios.mean(-1), differ, transforms)

    return classifier.map(jax.jit(probe), [images], len(images))


def has_exact_evidence(classifier: Classifier) -> bool:
    """Whether a class capsule is a squashed sum of votes, which splits exactly by position."""
    head = None if classifier.has_own_network else classifier.blueprint.abstract.head
    return isinstance(head, CapsuleHead) and head.method.sums_votes


def _gradient_times_input(scores_of: Any, inputs: Any) -> Cells:
    """Of each image's score, summed over everything at a position."""
    gradients = jax.grad(lambda x: scores_of(x).sum())(inputs)
    products = jax.tree.map(lambda g, x: (g * x).astype(jnp.float32), gradients, inputs)
    return jnp.stack([x.sum(range(3, x.ndim)) for x in jax.tree.leaves(products)]).sum(0)


def over_pixels(
    classifier: Classifier, cells: Cells, transforms: Transforms | None = None
) -> Float[np.ndarray, "images rows columns"]:
    """Puts each cell at the centre of its receptive field, and interpolates between them."""
    if cells[0].size == 1:
        raise NotApplicable(
            "The network's last map has one position, so it makes no picture. A larger "
            "data.image_size gives it more."
        )
    network, sides = known_network(classifier), classifier.preprocessing.network_shape[:2]
    first, step = network.backbone.centres(sides)
    for layer in network.head.hidden if isinstance(network.head, CapsuleHead) else []:
        window = layer.routing.window
        first, step = first + step * ((window.size - 1) / 2 - window.padding), step * window.stride
    grids = [np.indices(sides)] * len(cells) if transforms is None else _moved(sides, transforms)
    drawn = []
    for one, grid in zip(cells, grids, strict=True):
        places = (grid - first) / step
        places[0] *= sides[0] > 1  # a signal's one row
        is_seen = ((grid > -1) & (grid < np.reshape(sides, (2, 1, 1)))).all(0)
        drawn.append(is_seen * ndimage.map_coordinates(one, places, order=1, mode="grid-constant"))
    return np.stack(drawn)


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
