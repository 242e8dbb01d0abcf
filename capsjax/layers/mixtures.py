"""EM and VB routing as modules. Their poses are flat square matrices."""

import math
from typing import Literal

import jax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from capsjax import routing
from capsjax.errors import CapsjaxError
from capsjax.layers.description import Method, Sizes, first_iteration
from capsjax.layers.norm import BatchNorm
from capsjax.layers.options import cast, check_sizes, choice, positive
from capsjax.layers.weights import WeightsModule
from capsjax.routing import RoutingOutput, Window
from capsjax.routing.contract import RoutingPath, check_iterations, check_path
from capsjax.routing.em import STARTS
from capsjax.routing.masks import Mask, check_mask
from capsjax.routing.mixtures import annealing
from capsjax.routing.vb import vb_map_routing


def _weights(
    rngs: nnx.Rngs, sizes: tuple[int, int, int, int], init_scale: float | None, bias: float = 0
) -> WeightsModule:
    scale = None if init_scale is None else positive("init_scale", init_scale)
    weights = routing.init_mixture_weights(rngs.params(), *sizes, scale=scale)
    return WeightsModule(weights._replace(activation_bias=weights.activation_bias + bias))


class EMRouting(nnx.Module):
    """`routing.em_routing` with its weights.

    An output that captures no input has the activation σ(λβ_a), which starts as `init_activation`.
    λ is so small that training hardly moves it.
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
        iterations: int = 3,
        lambda_final: float = 0.01,
        variance_floor: float = 5e-4,
        start: Literal["uniform", "ones"] = "uniform",
        init_scale: float | None = None,
        init_activation: float = 0.5,
        path: RoutingPath = "auto",
    ) -> None:
        sizes = check_sizes(in_capsules, in_dim, out_capsules, out_dim)
        self.dtype = dtype
        self.path: RoutingPath = check_path(path)
        self.iterations = check_iterations(iterations)
        self.lambda_final = positive("lambda_final", lambda_final)
        self.variance_floor = positive("variance_floor", variance_floor)
        self.start = choice("start", start, STARTS)
        if positive("init_activation", init_activation) >= 1:
            raise CapsjaxError(f"init_activation must lie below 1, not at {init_activation}.")
        odds = init_activation / (1 - init_activation)
        bias = math.log(odds) / (lambda_final * annealing(iterations))
        self.weights = _weights(rngs, sizes, init_scale, bias)

    def __call__(
        self,
        poses: Float[Array, "*batch inputs in_dim"],
        activations: Float[Array, "*batch inputs"] | None = None,
        *,
        mask: Mask = None,
    ) -> RoutingOutput:
        return routing.em_routing(
            cast(poses, self.dtype),
            self.weights(),
            activations=activations,
            iterations=self.iterations,
            lambda_final=self.lambda_final,
            variance_floor=self.variance_floor,
            start=self.start,
            mask=mask,
            path=self.path,
        )


class VBRouting(nnx.Module):
    """`routing.vb_routing` with its weights and its two batch normalisations.

    The poses are BN(μ_j) and the activations σ(BN(z_j)), with one channel for each output.
    An output that is seldom active can thus never be far below σ(0) = ½.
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
        iterations: int = 3,
        init_scale: float = 0.025,  # large votes fall under the evidence floor, and learn slowly
        path: RoutingPath = "auto",
    ) -> None:
        sizes = check_sizes(in_capsules, in_dim, out_capsules, out_dim)
        self.dtype = dtype
        self.path: RoutingPath = check_path(path)
        self.iterations = check_iterations(iterations)
        self.weights = _weights(rngs, sizes, init_scale)
        self.pose_norm = BatchNorm(out_capsules, affine=False, rngs=rngs)
        self.score_norm = BatchNorm(out_capsules, affine=False, rngs=rngs)

    def __call__(
        self,
        poses: Float[Array, "*batch inputs in_dim"],
        activations: Float[Array, "*batch inputs"] | None = None,
        *,
        mask: Mask = None,
    ) -> RoutingOutput:
        raw = routing.vb_routing(
            cast(poses, self.dtype),
            self._weights(),
            activations=activations,
            iterations=self.iterations,
            mask=mask,
            path=self.path,
        )
        return self._normalize(raw, check_mask(poses, mask))

    def route_map(
        self,
        poses: Float[Array, "batch height width types in_dim"],
        activations: Float[Array, "batch height width types"] | None,
        window: Window,
        *,
        mask: Mask = None,
    ) -> RoutingOutput:
        """Routes every window of a map. All windows that hold an input compete for it."""
        raw = vb_map_routing(
            cast(poses, self.dtype),
            self._weights(),
            window,
            activations=activations,
            iterations=self.iterations,
            mask=mask,
            path=self.path,
        )
        # Unlike in `gather_mask`, the map's border is no kept input here.
        return self._normalize(raw, None if mask is None else window.gather(mask))

    def _weights(self) -> routing.MixtureWeights:
        """A batch's mean cancels the biases, so in training their gradient is rounding error alone.

        Adam would scale that up into a random walk, which the running mean cannot follow.
        """
        weights = self.weights()
        if self.score_norm.use_running_average:
            return weights
        return routing.MixtureWeights(weights.transforms, *jax.lax.stop_gradient(weights[1:]))

    def _normalize(self, raw: RoutingOutput, mask: Mask) -> RoutingOutput:
        """An example or window with no kept input is padding, and must not move the others."""
        assert raw.poses is not None
        is_real = None if mask is None else mask.any(-1)
        poses = self.pose_norm(raw.poses.swapaxes(-1, -2), mask=is_real).swapaxes(-1, -2)
        scores = self.score_norm(raw.activations, mask=is_real)
        return RoutingOutput(poses, jax.nn.sigmoid(scores), raw.couplings)


def _cost(layer: EMRouting | VBRouting, sizes: Sizes) -> int:
    """The matrix votes, each iteration's means and variances, and the distances between them."""
    return sizes.votes * (math.isqrt(sizes.out_dim) + 3 * layer.iterations - 1)


def _em_control(layer: EMRouting) -> EMRouting:
    """The first iteration gets the last one's temperature, so that only the couplings change."""
    layer.lambda_final *= annealing(layer.iterations) / annealing(1)
    layer.start = "uniform"
    return first_iteration(layer)


EM = Method(
    "em",
    EMRouting,
    primary="activated",
    matrix_poses=True,
    loss="margin",
    hidden_norm=True,
    # At the published values, every class that captures nothing keeps an activation of one half.
    class_options={"init_activation": 0.02, "lambda_final": 0.3},
    multiply_adds=_cost,
    control=_em_control,
)
VB = Method(
    "vb",
    VBRouting,
    primary="activated",
    matrix_poses=True,
    loss="cross_entropy",
    multiply_adds=_cost,
)
