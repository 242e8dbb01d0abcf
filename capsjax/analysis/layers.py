"""What each layer of capsules does, and what it would do with uniform couplings."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from capsjax import layers, routing
from capsjax.analysis.errors import NotApplicable
from capsjax.models import Network, Output
from capsjax.models.blueprint import Weights
from capsjax.models.heads import CapsuleHead
from capsjax.runs.classifier import Classifier, Pictures

DEAD_BELOW = 0.01

_ARE_SCORES = (
    "reads its class scores from the same logits as its couplings, so there is no prediction "
    "with uniform couplings to compare with."
)
_NO_CONTROL = {
    layers.UniformRouting: "Uniform routing's couplings are uniform already.",
    layers.SelfRouting: f"Self-routing {_ARE_SCORES}",
    layers.PrototypeRouting: f"Prototype routing {_ARE_SCORES}",
}
_UNKNOWN_CONTROL = (
    "This routing's couplings cannot be made uniform from outside: that takes an `iterations` "
    "attribute, and a first round with equal couplings. Train model.routing=uniform as a control."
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
    if classifier.has_own_network:
        raise NotApplicable("This network is your own, so capsjax does not know its layers.")
    return classifier.blueprint.abstract


def capsule_head(classifier: Classifier) -> CapsuleHead:
    head = known_network(classifier).head
    if not isinstance(head, CapsuleHead):
        raise NotApplicable("The pooling head has no capsules and no couplings.")
    return head


def layer_names(head: CapsuleHead) -> list[str]:
    return ["primary", *(f"hidden {place + 1}" for place in range(len(head.hidden))), "class"]


def activations_of(output: Output) -> list[Float[Array, "batch ... types"]]:
    """Each layer's activations, from the primary capsules up. The pooling head has none."""
    capsules = [] if output.primary is None else [output.primary, *output.routed]
    return [layer.activations.astype(jnp.float32) for layer in capsules]


def _couplings_of(output: Output) -> list[Float[Array, "batch ... inputs outputs"]]:
    """The barrier keeps XLA from spending seconds on folding uniform couplings as constants."""
    return jax.lax.optimization_barrier([x.couplings.astype(jnp.float32) for x in output.routed])


def measure_layers(classifier: Classifier, pictures: Pictures) -> list[Layer]:
    head = capsule_head(classifier)

    def probe(weights: Weights, pictures: Pictures) -> list[tuple[Array, Any]]:
        output = classifier.output(weights, pictures)
        maps = activations_of(output)
        # A window's padding is no capsule, and must not count as an undecided one.
        windows = [layer.routing.window for layer in head.hidden]
        real = [window.gather(jnp.ones_like(x)) for window, x in zip(windows, maps, strict=False)]
        pairs = zip(_couplings_of(output), [*real, 1.0], strict=True)
        entropies = [_entropy_and_count(*pair) for pair in pairs]
        return list(zip(maps, [None, *entropies], strict=True))

    results = classifier.map(jax.jit(probe), [pictures], len(pictures))
    return [
        Layer(
            name,
            values[0].size,
            float(values.mean()),
            float(np.mean(np.abs(values).max(0) < DEAD_BELOW)),
            float(sums[0].sum() / sums[1].sum()) if sums and sums[1].any() else None,
        )
        for name, (values, sums) in zip(layer_names(head), results, strict=True)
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


def predict_without_routing(classifier: Classifier, pictures: Pictures) -> Int[np.ndarray, " n"]:
    """The predictions of the same weights, with every layer's couplings held at 1/n."""
    if reason := _NO_CONTROL.get(type(capsule_head(classifier).classes.layer)):
        raise NotApplicable(reason)

    def probe(weights: Weights, pictures: Pictures) -> tuple[Array, Array]:
        network: Any = classifier.blueprint.network(weights)
        for holder in [*(layer.routing for layer in network.head.hidden), network.head.classes]:
            holder.layer = _unrouted(holder.layer)
        preprocessing = classifier.preprocessing
        output = network(preprocessing.standardize(preprocessing.pixels(pictures)))
        gaps = [jnp.abs(x * x.shape[-1] - 1) for x in _couplings_of(output)]
        worst = jnp.stack([gap.reshape(len(pictures), -1).max(1) for gap in gaps], 1)
        return output.scores.argmax(-1), worst < 0.02  # bfloat16 holds 1/n no better

    predictions, is_uniform = classifier.map(jax.jit(probe), [pictures], len(pictures))
    if not is_uniform.all():
        raise NotApplicable(_UNKNOWN_CONTROL)
    return predictions


def _unrouted(layer: Any) -> nnx.Module:
    """Iterative methods start from uniform couplings, so their first round is the control."""
    if type(layer) is layers.AttentionRouting:
        return _SummedVotes(layer.weights().transforms)
    if isinstance(layer, layers.EMRouting):
        # The first round gets the last one's temperature, so that only the couplings change.
        layer.lambda_final *= (1 - 0.95**layer.iterations) / (1 - 0.95)
        layer.start = "uniform"
    if "iterations" in vars(layer):
        layer.iterations = 1
    return layer


class _SummedVotes(nnx.Module):
    """Attention routing with neither attention nor priors."""

    def __init__(self, transforms: Array) -> None:
        self.transforms = nnx.Param(transforms)

    def __call__(self, poses: Array, activations: Array | None = None) -> routing.RoutingOutput:
        return routing.uniform_routing(poses, self.transforms[...], squash=routing.exp_squash)
