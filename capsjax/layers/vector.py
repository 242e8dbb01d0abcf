"""Dynamic, modified and uniform routing as modules. Their only weights make the votes."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from capsjax import routing
from capsjax.layers.options import cast, check_sizes, choice, find_squash, flag, positive
from capsjax.routing import RoutingOutput
from capsjax.routing.contract import check_iterations
from capsjax.routing.modified import READINGS
from capsjax.routing.squashing import Squash

_INIT_LENGTH = 0.1


def _vote_weights(
    rngs: nnx.Rngs,
    shape: tuple[int, int, int, int],
    init_scale: float | None,
    init_length: float,
    gain: float = 1.0,
) -> nnx.Param:
    """Normal weights with deviation `init_scale`, or else one that suits the layer's sizes.

    For inputs of length 1, the first round's sum gain·Σ_i W_ij u_i / n has a length of about
    gain·deviation·√(m·e)/n. The default deviation makes that `init_length`.
    """
    check_sizes(*shape)
    inputs, _, outputs, out_dim = shape
    deviation = positive("init_length", init_length) * outputs / math.sqrt(inputs * out_dim) / gain
    if init_scale is not None:
        deviation = positive("init_scale", init_scale)
    return nnx.Param(deviation * jax.random.normal(rngs.params(), shape, jnp.float32))


class DynamicRouting(nnx.Module):
    """`routing.dynamic_routing` with its weights."""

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
        squash: Squash | str = "squash",
        stop_gradient: bool = False,
        init_scale: float | None = None,
        init_length: float = _INIT_LENGTH,
    ) -> None:
        self.dtype = dtype
        self.iterations = check_iterations(iterations)
        self.squash = find_squash(squash)
        self.stop_gradient = flag("stop_gradient", stop_gradient)
        shape = (in_capsules, in_dim, out_capsules, out_dim)
        self.weights = _vote_weights(rngs, shape, init_scale, init_length)

    def __call__(
        self,
        poses: Float[Array, "*batch inputs in_dim"],
        activations: Float[Array, "*batch inputs"] | None = None,
    ) -> RoutingOutput:
        return routing.dynamic_routing(
            cast(poses, self.dtype),
            self.weights[...],
            activations=activations,
            iterations=self.iterations,
            squash=self.squash,
            stop_gradient=self.stop_gradient,
        )


class ModifiedRouting(nnx.Module):
    """`routing.modified_routing` with its weights. `gain` multiplies the summed votes."""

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
        squash: Squash | str = "exp_squash",
        reading: Literal["norm", "sum"] = "norm",
        gain: float = 1.0,
        init_scale: float | None = None,
        init_length: float = _INIT_LENGTH,
    ) -> None:
        self.dtype = dtype
        self.iterations = check_iterations(iterations)
        self.squash = find_squash(squash)
        self.reading = choice("reading", reading, READINGS)
        self.gain = positive("gain", gain)
        shape = (in_capsules, in_dim, out_capsules, out_dim)
        self.weights = _vote_weights(rngs, shape, init_scale, init_length, self.gain)

    def __call__(
        self,
        poses: Float[Array, "*batch inputs in_dim"],
        activations: Float[Array, "*batch inputs"] | None = None,
    ) -> RoutingOutput:
        return routing.modified_routing(
            cast(poses * self.gain, self.dtype),
            self.weights[...],
            activations=activations,
            iterations=self.iterations,
            squash=self.squash,
            reading=self.reading,
        )


class UniformRouting(nnx.Module):
    """`routing.uniform_routing` with its weights. `gain` multiplies the summed votes."""

    def __init__(
        self,
        in_capsules: int,
        in_dim: int,
        out_capsules: int,
        out_dim: int,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike | None = None,
        squash: Squash | str = "squash",
        gain: float = 1.0,
        init_scale: float | None = None,
        init_length: float = _INIT_LENGTH,
    ) -> None:
        self.dtype = dtype
        self.squash = find_squash(squash)
        self.gain = positive("gain", gain)
        shape = (in_capsules, in_dim, out_capsules, out_dim)
        self.weights = _vote_weights(rngs, shape, init_scale, init_length, self.gain)

    def __call__(
        self,
        poses: Float[Array, "*batch inputs in_dim"],
        activations: Float[Array, "*batch inputs"] | None = None,
    ) -> RoutingOutput:
        return routing.uniform_routing(
            cast(poses * self.gain, self.dtype),
            self.weights[...],
            activations=activations,
            squash=self.squash,
        )
