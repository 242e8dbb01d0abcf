"""Prototype routing as a module."""

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from capsjax import routing
from capsjax.layers.description import COUPLINGS_ARE_SCORES, Method, Sizes
from capsjax.layers.options import cast, check_sizes, choice, flag
from capsjax.layers.weights import WeightsModule
from capsjax.routing import RoutingOutput, Window
from capsjax.routing.contract import RoutingPath, check_path
from capsjax.routing.masks import Mask
from capsjax.routing.prototype import ACTIVATIONS, Activation, prototype_map_routing


class PrototypeRouting(nnx.Module):
    """`routing.prototype_routing` with its weights."""

    def __init__(
        self,
        in_capsules: int,
        in_dim: int,
        out_capsules: int,
        out_dim: int,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike | None = None,
        activation: Activation = "mean",
        residual: bool = True,
        path: RoutingPath = "auto",
    ) -> None:
        sizes = check_sizes(in_capsules, in_dim, out_capsules, out_dim)
        self.dtype = dtype
        self.path: RoutingPath = check_path(path)
        self.activation = choice("activation", activation, ACTIVATIONS)
        self.residual = flag("residual", residual)
        self.weights = WeightsModule(routing.init_prototype_weights(rngs.params(), *sizes))

    def __call__(
        self,
        poses: Float[Array, "*batch inputs in_dim"],
        activations: Float[Array, "*batch inputs"] | None = None,
        *,
        mask: Mask = None,
    ) -> RoutingOutput:
        return routing.prototype_routing(
            cast(poses, self.dtype),
            self.weights(),
            activations=activations,
            activation=self.activation,
            residual=self.residual,
            mask=mask,
            path=self.path,
        )

    def route_map(
        self,
        poses: Float[Array, "batch height width types in_dim"],
        activations: Float[Array, "batch height width types"] | None,
        window: Window,
        *,
        mask: Mask = None,
    ) -> RoutingOutput:
        """Routes every window of a map, and projects each cell only once."""
        return prototype_map_routing(
            cast(poses, self.dtype),
            self.weights(),
            window,
            activations=activations,
            activation=self.activation,
            residual=self.residual,
            mask=mask,
            path=self.path,
        )


def _cost(_: PrototypeRouting, sizes: Sizes) -> int:
    """The projection, the affinities, the weighted sum and the output layer."""
    inputs, in_dim, outputs, out_dim = sizes
    return out_dim * (inputs * in_dim + 2 * inputs * outputs + outputs * out_dim)


PROTOTYPE = Method(
    "prototype",
    PrototypeRouting,
    primary="activated",
    loss="cross_entropy",
    window=1,
    hidden_norm=True,
    class_options={"activation": "softmax"},
    class_fixed={"residual": False},
    multiply_adds=_cost,
    control=f"Prototype routing {COUPLINGS_ARE_SCORES}",
)
