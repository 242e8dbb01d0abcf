"""Inverted dot-product attention routing as a module."""

import math

import jax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from capsjax import routing
from capsjax.layers.description import Method, Sizes
from capsjax.layers.options import cast, check_sizes, flag, positive
from capsjax.layers.weights import WeightsModule
from capsjax.routing import RoutingOutput
from capsjax.routing.contract import RoutingPath, check_iterations, check_path
from capsjax.routing.masks import Mask


class InvertedAttentionRouting(nnx.Module):
    """`routing.inverted_attention_routing` with its weights.

    With `scored`, the activations are the sigmoid of `readout`, a linear map that all poses share.
    """

    def __init__(
        self,
        in_capsules: int,
        in_dim: int,
        out_capsules: int,
        out_dim: int,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike | None = None,
        iterations: int = 2,
        scored: bool = False,
        init_scale: float | None = None,
        path: RoutingPath = "auto",
    ) -> None:
        sizes = check_sizes(in_capsules, in_dim, out_capsules, out_dim)
        self.dtype = dtype
        self.path: RoutingPath = check_path(path)
        self.iterations = check_iterations(iterations)
        scale = None if init_scale is None else positive("init_scale", init_scale)
        self.weights = WeightsModule(
            routing.init_inverted_attention_weights(rngs.params(), *sizes, scale=scale)
        )
        self.readout = nnx.Linear(out_dim, 1, rngs=rngs) if flag("scored", scored) else None

    def __call__(
        self,
        poses: Float[Array, "*batch inputs in_dim"],
        activations: Float[Array, "*batch inputs"] | None = None,
        *,
        mask: Mask = None,
    ) -> RoutingOutput:
        out = routing.inverted_attention_routing(
            cast(poses, self.dtype),
            self.weights(),
            activations=activations,
            iterations=self.iterations,
            mask=mask,
            path=self.path,
        )
        if self.readout is None or out.poses is None:
            return out
        return out._replace(activations=jax.nn.sigmoid(self.readout(out.poses)[..., 0]))


def _cost(layer: InvertedAttentionRouting, sizes: Sizes) -> int:
    """The matrix votes, a weighted sum in each iteration, and the agreements between iterations."""
    return sizes.votes * (math.isqrt(sizes.out_dim) + 2 * layer.iterations - 1)


INVERTED_ATTENTION = Method(
    "inverted_attention",
    InvertedAttentionRouting,
    matrix_poses=True,
    loss="cross_entropy",
    class_fixed={"scored": True},
    multiply_adds=_cost,
)
