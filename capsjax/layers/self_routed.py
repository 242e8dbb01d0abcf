"""Self-routing as a module."""

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from capsjax import routing
from capsjax.layers.description import COUPLINGS_ARE_SCORES, Method, Sizes
from capsjax.layers.options import cast, check_sizes
from capsjax.layers.weights import WeightsModule
from capsjax.routing import RoutingOutput
from capsjax.routing.contract import RoutingPath, check_path
from capsjax.routing.masks import Mask


class SelfRouting(nnx.Module):
    """`routing.self_routing` with its weights. With `out_dim=None` it computes no poses."""

    def __init__(
        self,
        in_capsules: int,
        in_dim: int,
        out_capsules: int,
        out_dim: int | None,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike | None = None,
        path: RoutingPath = "auto",
    ) -> None:
        sizes = check_sizes(in_capsules, in_dim, out_capsules, 1 if out_dim is None else out_dim)
        self.dtype = dtype
        self.path: RoutingPath = check_path(path)
        self.weights = WeightsModule(routing.init_self_weights(rngs.params(), *sizes[:3], out_dim))

    def __call__(
        self,
        poses: Float[Array, "*batch inputs in_dim"],
        activations: Float[Array, "*batch inputs"] | None = None,
        *,
        mask: Mask = None,
    ) -> RoutingOutput:
        return routing.self_routing(
            cast(poses, self.dtype),
            self.weights(),
            activations=activations,
            mask=mask,
            path=self.path,
        )


def _cost(_: SelfRouting, sizes: Sizes) -> int:
    """The routing logits and the activations, and any votes with their mean."""
    return (sizes.inputs * sizes.outputs + sizes.votes) * (sizes.in_dim + 1)


SELF = Method(
    "self",
    SelfRouting,
    primary="activated",
    loss="cross_entropy",
    hidden_norm=True,
    class_poses=False,
    multiply_adds=_cost,
    control=f"Self-routing {COUPLINGS_ARE_SCORES}",
)
