"""What each layer of capsules does, and what it would do with uniform couplings."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from capsjax.data.transforms.preprocessing import ImageBatch
from capsjax.errors import NotApplicable
from capsjax.models import Network, Output
from capsjax.models.blueprint import Weights
from capsjax.models.capsule_layers import layer_names
from capsjax.models.heads import CapsuleHead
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
        capsules: of every type, at every position.
        dead: the share whose activation stays below `DEAD_BELOW` on every image.
        entropy: of an input's couplings, from 0 (one output) to 1 (uniform). None for the
            primary capsules, which nothing routes to.
    """

    name: str
    capsules: int
    mean_activation: float
    dead: float
    entropy: float | None


def known_network(classifier: Classifier) -> Network:
    if name := classifier.config.model.architecture:
        raise NotApplicable(f"The {name} network is one module, whose layers are not examined.")
    if classifier.has_own_network:
        raise NotApplicable("This network is your own, so capsjax does not know its layers.")
    return classifier.blueprint.abstract


def capsule_head(classifier: Classifier) -> CapsuleHead:
    head = known_network(classifier).head
    if not isinstance(head, CapsuleHead):
        raise NotApplicable("The pooling head has no capsules and no couplings.")
    return head


def activations_of(output: Output) -> list[Float[Array, "batch ... types"]]:
    """Each layer's activations, from the primary capsules up. The pooling head has none."""
    capsules = [] if output.primary is None else [output.primary, *output.routed]
    return [layer.activations.astype(jnp.float32) for layer in capsules]


def _couplings_of(output: Output) -> list[Float[Array, "batch ... inputs outputs"]]:
    """The barrier keeps XLA from spending seconds on folding uniform couplings as constants."""
    return jax.lax.optimization_barrier([x.couplings.astype(jnp.float32) for x in output.routed])


def measure_layers(classifier: Classifier, images: ImageBatch) -> list[Layer]:
    head = capsule_head(classifier)

    def probe(weights: Weights, images: ImageBatch) -> list[tuple[Array, Any]]:
        output = classifier.output(weights, images)
        maps = activations_of(output)
        # A window's padding is no capsule, and must not count as an undecided one.
        windows = [layer.routing.window for layer in head.hidden]
        real = [window.gather(jnp.ones_like(x)) for window, x in zip(windows, maps, strict=False)]
        pairs = zip(_couplings_of(output), [*real, 1.0], strict=True)
        entropies = [_entropy_and_count(*pair) for pair in pairs]
        return list(zip(maps, [None, *entropies], strict=True))

    results = classifier.map(jax.jit(probe), [images], len(images))
    return [
        Layer(
            name,
            values[0].size,
            float(values.mean()),
            float(np.mean(np.abs(values).max(0) < DEAD_BELOW)),
            float(sums[0].sum() / sums[1].sum()) if sums and sums[1].any() else None,
        )
        for name, (values, sums) in zip(layer_names(len(head.hidden)), results, strict=True)
    ]


def _entropy_and_count(
    couplings: Float[Array, "batch ... inputs outputs"], counts: Array | float
) -> tuple[Float[Array, " batch"], Float[Array, " batch"]]:
    """Sums over each image's inputs. Attention's couplings may be negative, and VB's all zero."""
    couplings = jnp.maximum(couplings, 0)
    totals = couplings.sum(-1, keepdims=True)
    shares = couplings / jnp.where(totals > 0, totals, 1)
    entropy = jax.scipy.special.entr(shares).sum(-1) / math.log(max(shares.shape[-1], 2))
    counts = counts * (totals[..., 0] > 0)
    inputs = tuple(range(1, entropy.ndim))
    return (entropy * counts).sum(inputs), counts.sum(inputs)


def predict_without_routing(classifier: Classifier, images: ImageBatch) -> Int[np.ndarray, " n"]:
    """The predictions of the same weights, with every layer's couplings held at 1/n."""
    if isinstance(control := capsule_head(classifier).method.control, str):
        raise NotApplicable(control)

    def probe(weights: Weights, images: ImageBatch) -> tuple[Array, Array]:
        network: Any = classifier.blueprint.network(weights)
        for holder in [*(layer.routing for layer in network.head.hidden), network.head.classes]:
            holder.layer = control(holder.layer)
        output = network(classifier.inputs(images))
        gaps = [jnp.abs(x * x.shape[-1] - 1) for x in _couplings_of(output)]
        worst = jnp.stack([gap.reshape(len(images), -1).max(1) for gap in gaps], 1)
        return classifier.task.predict(output.scores), worst < 0.02  # bfloat16 holds 1/n no better

    predictions, is_uniform = classifier.map(jax.jit(probe), [images], len(images))
    if not is_uniform.all():
        raise NotApplicable(_UNKNOWN_CONTROL)
    return predictions
