"""What each layer of capsules does, and what it would do with uniform couplings."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from capsjax.data.transforms.preprocessing import ImageBatch
from capsjax.errors import NotApplicable
from capsjax.layers.methods import METHODS, Method, find_method
from capsjax.models.blueprint import Weights
from capsjax.models.capsule_layers import CapsuleLayer, widened
from capsjax.runs.classifier import Classifier

DEAD_BELOW = 0.01

_UNKNOWN_CONTROL = (
    "This routing's couplings cannot be made uniform from outside: that takes an `iterations` "
    "attribute, and a first iteration with equal couplings. Train model.routing=uniform as a "
    "control."
)


class Layer(NamedTuple):
    """One layer of capsules, over a sample of images.

    Attributes:
        capsules: their number, over all types and positions.
        dead: the share whose activation stays below `DEAD_BELOW` on every image.
        entropy: the mean entropy of an input's couplings, from 0 (one output) to 1 (uniform). None
            for a layer that nothing routes to.
    """

    name: str
    capsules: int
    mean_activation: float
    dead: float
    entropy: float | None


def method_of(network: nnx.Module) -> Method | None:
    """The network's routing method, or None if it did not get one from the config."""
    method = getattr(getattr(network, "head", network), "method", None)
    return method if isinstance(method, Method) else None


def measure_layers(classifier: Classifier, images: ImageBatch) -> list[Layer]:
    def probe(weights: Weights, images: ImageBatch) -> list[tuple[CapsuleLayer, Any]]:
        layers, results = widened(classifier.output(weights, images).capsules), []
        for below, layer in zip([layers[0], *layers], layers, strict=False):
            sums = None
            if layer.couplings is not None:
                # Padding is not a capsule, so its couplings must not count towards the entropy.
                sums = _entropy_and_count(layer.couplings, layer.sources(below)[None] >= 0)
            results.append((CapsuleLayer(layer.name, None, layer.activations), sums))
        return results

    results = classifier.map(jax.jit(probe), [images], len(images))
    return [
        Layer(
            layer.name,
            layer.activations[0].size,
            float(layer.activations.mean()),
            float(np.mean(np.abs(layer.activations).max(0) < DEAD_BELOW)),
            float(sums[0].sum() / sums[1].sum()) if sums and sums[1].any() else None,
        )
        for layer, sums in results
    ]


def _entropy_and_count(
    couplings: Float[Array, "batch ... inputs outputs"], counts: Bool[Array, "1 ... inputs"]
) -> tuple[Float[Array, " batch"], Float[Array, " batch"]]:
    """Both are summed per image. Attention's couplings may be negative, and VB's all zero."""
    couplings = jnp.maximum(couplings, 0)
    totals = couplings.sum(-1, keepdims=True)
    shares = couplings / jnp.where(totals > 0, totals, 1)
    entropy = jax.scipy.special.entr(shares).sum(-1) / math.log(max(shares.shape[-1], 2))
    counts = counts * (totals[..., 0] > 0)
    inputs = tuple(range(1, entropy.ndim))
    return (entropy * counts).sum(inputs), counts.sum(inputs)


def predict_without_routing(classifier: Classifier, images: ImageBatch) -> Int[np.ndarray, " n"]:
    """The predictions of the same weights, with every layer's couplings held at 1/n."""
    known = tuple(method.layer for method in METHODS.values())

    def controlled(_: Any, module: Any) -> Any:
        method = method_of(classifier.blueprint.abstract)
        if method is None or not isinstance(module, method.layer):
            method = find_method(type(module)) if isinstance(module, known) else None
        if method and isinstance(method.control, str):
            raise NotApplicable(method.control)
        return method.control(module) if method else module  # pyright: ignore[reportCallIssue]

    def probe(weights: Weights, images: ImageBatch) -> tuple[Array, Array]:
        network = nnx.recursive_map(controlled, classifier.blueprint.network(weights))
        output = network(classifier.inputs(images))
        layers = widened(getattr(output, "capsules", ()))
        if not (couplings := [x.couplings for x in layers if x.couplings is not None]):
            raise NotApplicable("None of this network's capsule layers has couplings.")
        gaps = [jnp.abs(x * x.shape[-1] - 1) for x in couplings]
        worst = jnp.stack([gap.reshape(len(images), -1).max(1) for gap in gaps], 1)
        # 1/n is this inexact in bfloat16
        return classifier.task.predict(output.scores), worst < 0.02

    predictions, is_uniform = classifier.map(jax.jit(probe), [images], len(images))
    if not is_uniform.all():
        raise NotApplicable(_UNKNOWN_CONTROL)
    return predictions
