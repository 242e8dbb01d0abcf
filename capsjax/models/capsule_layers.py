"""A network's capsules, layer by layer: all that reports know of its inside."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from capsjax.errors import CapsjaxError, NotApplicable
from capsjax.routing import Window


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CapsuleLayer:
    """One layer's capsules, which may lie on a map. `CapsuleLayer(name, *routed)` makes one.

    Attributes:
        poses: None for capsules that have only activations.
        couplings: from the layer below; None if nothing routes to this one.
        window: of a convolutional layer. Without one, every capsule below is an input.
    """

    name: str = dataclasses.field(metadata={"static": True})
    poses: Float[Array, "images *map types dim"] | None
    activations: Float[Array, "images *map types"]
    couplings: Float[Array, "images *map inputs types"] | None = None
    window: Window | None = dataclasses.field(default=None, metadata={"static": True})

    def sources(self, below: "CapsuleLayer") -> Int[Array, "*map inputs"]:
        """Each input's place among an image's capsules `below`, or -1 for a window's padding."""
        shape = below.activations.shape[1:]
        places = jnp.arange(1.0, math.prod(shape) + 1)
        if self.window is not None:
            places = self.window.gather(places.reshape(1, *shape))[0]
        return places.astype(int) - 1


def widened(layers: Sequence[CapsuleLayer]) -> list[CapsuleLayer]:
    """In float32. The barrier keeps XLA from spending seconds on folding uniform couplings."""
    if not layers:
        raise NotApplicable(
            "This network gives no capsule layers. The pooling head has no capsules, and a network "
            "of your own returns its layers as Output.capsules."
        )
    return jax.lax.optimization_barrier(jax.tree.map(lambda x: x.astype(jnp.float32), [*layers]))


def check_layers(layers: Sequence[CapsuleLayer]) -> None:
    """Refuses a user's layers, of one image, before training and not in the report after it."""
    if not isinstance(layers, tuple | list) or not all(isinstance(x, CapsuleLayer) for x in layers):
        raise CapsjaxError("Output.capsules must be a list of capsjax.models.CapsuleLayer.")
    if len({layer.name for layer in layers}) < len(layers):
        raise CapsjaxError("Each layer in Output.capsules needs a name of its own.")
    for below, layer in zip([None, *layers], layers, strict=False):
        if len(shape := layer.activations.shape) < 2 or shape[0] != 1:
            raise CapsjaxError(f"The activations of {layer.name!r} need axes [batch, ..., types].")
        if layer.couplings is None:
            continue
        inputs = None if below is None else jax.eval_shape(layer.sources, below).shape
        if inputs is None or layer.couplings.shape != (1, *inputs, shape[-1]):
            raise CapsjaxError(
                f"The couplings of {layer.name!r}, of shape {layer.couplings.shape}, do not fit "
                "the layer before it. List the layers from the lowest up, and give a "
                "convolutional one its window."
            )
