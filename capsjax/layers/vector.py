"""The modules whose outputs are squashed sums of votes: dynamic, modified, uniform, attention."""

from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from capsjax import routing
from capsjax.layers.options import cast, check_sizes, choice, find_squash, flag, positive
from capsjax.layers.weights import Weights
from capsjax.routing import RoutingOutput
from capsjax.routing.contract import RoutingPath, check_iterations, check_path
from capsjax.routing.masks import Mask
from capsjax.routing.modified import READINGS
from capsjax.routing.squashing import Squash
from capsjax.routing.votes import INIT_LENGTH, vote_deviation


def _deviation(
    sizes: tuple[int, int, int, int], init_scale: float | None, init_length: float, gain: float = 1
) -> float:
    """`init_scale`, or else the deviation of W at which the first sums are `init_length` long."""
    inputs, _, outputs, out_dim = sizes
    length = positive("init_length", init_length) / gain
    if init_scale is None:
        return vote_deviation(inputs, outputs, out_dim, length)
    return positive("init_scale", init_scale)


def _normal(rngs: nnx.Rngs, sizes: tuple[int, ...], deviation: float) -> nnx.Param:
    return nnx.Param(deviation * jax.random.normal(rngs.params(), sizes, jnp.float32))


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
        init_length: float = INIT_LENGTH,
        path: RoutingPath = "auto",
    ) -> None:
        self.dtype = dtype
        self.path: RoutingPath = check_path(path)
        self.iterations = check_iterations(iterations)
        self.squash = find_squash(squash)
        self.stop_gradient = flag("stop_gradient", stop_gradient)
        sizes = check_sizes(in_capsules, in_dim, out_capsules, out_dim)
        self.weights = _normal(rngs, sizes, _deviation(sizes, init_scale, init_length))

    def __call__(
        self,
        poses: Float[Array, "*batch inputs in_dim"],
        activations: Float[Array, "*batch inputs"] | None = None,
        *,
        mask: Mask = None,
    ) -> RoutingOutput:
        return routing.dynamic_routing(
            cast(poses, self.dtype),
            self.weights[...],
            activations=activations,
            iterations=self.iterations,
            squash=self.squash,
            stop_gradient=self.stop_gradient,
            mask=mask,
            path=self.path,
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
        init_length: float = INIT_LENGTH,
        path: RoutingPath = "auto",
    ) -> None:
        self.dtype = dtype
        self.path: RoutingPath = check_path(path)
        self.iterations = check_iterations(iterations)
        self.squash = find_squash(squash)
        self.reading = choice("reading", reading, READINGS)
        self.gain = positive("gain", gain)
        sizes = check_sizes(in_capsules, in_dim, out_capsules, out_dim)
        self.weights = _normal(rngs, sizes, _deviation(sizes, init_scale, init_length, self.gain))

    def __call__(
        self,
        poses: Float[Array, "*batch inputs in_dim"],
        activations: Float[Array, "*batch inputs"] | None = None,
        *,
        mask: Mask = None,
    ) -> RoutingOutput:
        return routing.modified_routing(
            cast(poses * self.gain, self.dtype),
            self.weights[...],
            activations=activations,
            iterations=self.iterations,
            squash=self.squash,
            reading=self.reading,
            mask=mask,
            path=self.path,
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
        init_length: float = INIT_LENGTH,
        path: RoutingPath = "auto",
    ) -> None:
        self.dtype = dtype
        self.path: RoutingPath = check_path(path)
        self.squash = find_squash(squash)
        self.gain = positive("gain", gain)
        sizes = check_sizes(in_capsules, in_dim, out_capsules, out_dim)
        self.weights = _normal(rngs, sizes, _deviation(sizes, init_scale, init_length, self.gain))

    def __call__(
        self,
        poses: Float[Array, "*batch inputs in_dim"],
        activations: Float[Array, "*batch inputs"] | None = None,
        *,
        mask: Mask = None,
    ) -> RoutingOutput:
        return routing.uniform_routing(
            cast(poses * self.gain, self.dtype),
            self.weights[...],
            activations=activations,
            squash=self.squash,
            mask=mask,
            path=self.path,
        )


class AttentionRouting(nnx.Module):
    """`routing.attention_routing` with its weights."""

    def __init__(
        self,
        in_capsules: int,
        in_dim: int,
        out_capsules: int,
        out_dim: int,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike | None = None,
        init_scale: float | None = None,
        init_length: float = INIT_LENGTH,
        path: RoutingPath = "auto",
    ) -> None:
        sizes = check_sizes(in_capsules, in_dim, out_capsules, out_dim)
        self.dtype = dtype
        self.path: RoutingPath = check_path(path)
        scale = _deviation(sizes, init_scale, init_length)
        self.weights = Weights(routing.init_attention_weights(rngs.params(), *sizes, scale=scale))

    def __call__(
        self,
        poses: Float[Array, "*batch inputs in_dim"],
        activations: Float[Array, "*batch inputs"] | None = None,
        *,
        mask: Mask = None,
    ) -> RoutingOutput:
        return routing.attention_routing(
            cast(poses, self.dtype),
            self.weights(),
            activations=activations,
            mask=mask,
            path=self.path,
        )
