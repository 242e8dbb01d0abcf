"""A network's capsules, layer by layer."""

from collections import OrderedDict
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.errors import NotApplicable
from capsjax.models.heads import Output


class CapsuleLayer(NamedTuple):
    """One layer's capsules. Below the classes they lie on a map, of a height and a width.

    Attributes:
        poses: None for class capsules that have only activations.
        couplings: from the layer below; None for the primary capsules.
    """

    poses: Float[Array, "images *map types dim"] | None
    activations: Float[Array, "images *map types"]
    couplings: Float[Array, "images *map inputs types"] | None


def layer_names(hidden: int) -> list[str]:
    return ["primary", *(f"hidden {place + 1}" for place in range(hidden)), "class"]


def capsule_layers(output: Output) -> OrderedDict[str, CapsuleLayer]:
    """Those that `output` holds, in float32, from the lowest up. JAX would sort a plain dict."""
    if not output.routed:
        raise NotApplicable(
            "This network gives no capsule layers. The pooling head has none, and a whole network "
            "must return them as Output.primary and Output.routed."
        )
    first, *names = layer_names(len(output.routed) - 1)
    layers = {} if output.primary is None else {first: CapsuleLayer(*output.primary, None)}
    layers |= {name: CapsuleLayer(*x) for name, x in zip(names, output.routed, strict=True)}
    # The barrier keeps XLA from spending seconds on folding uniform couplings as constants.
    widened = jax.tree.map(lambda x: x.astype(jnp.float32), OrderedDict(layers))
    return jax.lax.optimization_barrier(widened)
