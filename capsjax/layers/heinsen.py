"""Heinsen's routing as a module."""

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from capsjax import routing
from capsjax.layers.description import Method, Sizes
from capsjax.layers.options import cast, check_sizes, find_squash, flag
from capsjax.layers.weights import WeightsModule
from capsjax.routing import RoutingOutput, Window
from capsjax.routing.contract import RoutingPath, check_iterations, check_path
from capsjax.routing.heinsen import heinsen_map_routing
from capsjax.routing.masks import Mask
from capsjax.routing.numerics import length
from capsjax.routing.squashing import Squash


class HeinsenRouting(nnx.Module):
    """`routing.heinsen_routing` with its weights.

    `any_length` shares the weights among the inputs, of which there may then be any number.
    `squash` is applied to the outputs, whose lengths are then scores if `normalize` is off.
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
        normalize: bool = True,
        squash: Squash | str | None = None,
        any_length: bool = False,
        path: RoutingPath = "auto",
    ) -> None:
        sizes = check_sizes(in_capsules, in_dim, out_capsules, out_dim)
        self.dtype = dtype
        self.path: RoutingPath = check_path(path)
        self.iterations = check_iterations(iterations)
        self.normalize = flag("normalize", normalize)
        self.squash = None if squash is None else find_squash(squash)
        inputs = None if flag("any_length", any_length) else in_capsules
        self.weights = WeightsModule(
            routing.init_heinsen_weights(rngs.params(), inputs, *sizes[1:])
        )

    def __call__(
        self,
        poses: Float[Array, "*batch inputs in_dim"],
        activations: Float[Array, "*batch inputs"] | None = None,
        *,
        mask: Mask = None,
    ) -> RoutingOutput:
        out = routing.heinsen_routing(
            cast(poses, self.dtype),
            self.weights(),
            activations=activations,
            iterations=self.iterations,
            normalize=self.normalize,
            mask=mask,
            path=self.path,
        )
        return self._squashed(out)

    def route_map(
        self,
        poses: Float[Array, "batch height width types in_dim"],
        activations: Float[Array, "batch height width types"] | None,
        window: Window,
        *,
        mask: Mask = None,
    ) -> RoutingOutput:
        """Routes every window of a map, without holding all the windows at once."""
        out = heinsen_map_routing(
            cast(poses, self.dtype),
            self.weights(),
            window,
            iterations=self.iterations,
            normalize=self.normalize,
            mask=mask,
            path=self.path,
        )
        return self._squashed(out)

    def _squashed(self, out: RoutingOutput) -> RoutingOutput:
        if self.squash is None or out.poses is None:
            return out
        squashed = self.squash(out.poses)
        return RoutingOutput(squashed, length(squashed), out.couplings)


def _cost(layer: HeinsenRouting, sizes: Sizes) -> int:
    """The input gates, each iteration's outputs, and the scored predictions between iterations."""
    inputs, in_dim, outputs, out_dim = sizes
    return in_dim * (inputs + (2 * layer.iterations - 1) * outputs * (inputs + out_dim))


HEINSEN = Method(
    "heinsen",
    HeinsenRouting,
    class_fixed={"normalize": False, "squash": "squash"},
    multiply_adds=_cost,
)
