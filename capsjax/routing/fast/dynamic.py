"""Dynamic routing in tiles for large layers on a CPU, and otherwise on the votes or without."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax.routing.fast.dynamic_iterations import route_in_tiles
from capsjax.routing.fast.platforms import by_platform, suits_tiles
from capsjax.routing.fast.primitives import agreement, weighted_sum
from capsjax.routing.numerics import product, widen
from capsjax.routing.squashing import Squash
from capsjax.routing.votes import is_shared, summed_votes

_Sum = Callable[[Array], Array]


def route(
    poses: Array, weights: Array, iterations: int, squash: Squash, stop_gradient: bool
) -> tuple[Array, Array]:
    """The output poses and the couplings."""
    if iterations == 1 or poses.size == 0:
        outputs = weights.shape[-2]
        sums = summed_votes(poses, weights) / outputs
        return squash(sums), jnp.full((*poses.shape[:-1], outputs), 1 / outputs, sums.dtype)

    settings = (iterations, squash, stop_gradient)
    if is_shared(weights):  # whose sums cost less than the votes, on any platform
        return _iterate(*_without_votes(poses, weights), *settings)

    def compute(in_tiles: bool) -> tuple[Array, Array]:
        if in_tiles:
            return route_in_tiles(poses, weights, *settings)
        return _iterate(*_on_votes(poses, weights), *settings)

    return by_platform(compute, cpu=suits_tiles(poses, math.prod(weights.shape[2:])), default=False)


def _on_votes(poses: Array, weights: Array) -> tuple[Array, _Sum, _Sum]:
    """The first iteration's sums, the agreement with some outputs, and the weighted sum."""
    # Not `all_votes`, which gives float32: XLA may store that even if it is then cast down.
    votes = jnp.einsum("...id,idje->...ije", poses, weights.astype(poses.dtype))
    return (
        widen(votes).sum(axis=-3) / weights.shape[-2],
        lambda outputs: product("...ije,...je->...ij", votes, outputs, poses.dtype),
        lambda couplings: product("...ij,...ije->...je", couplings, votes, poses.dtype),
    )


def _without_votes(poses: Array, weights: Array) -> tuple[Array, _Sum, _Sum]:
    first = summed_votes(poses, weights) / weights.shape[-2]
    return first, partial(agreement, poses, weights), partial(weighted_sum, poses, weights)


def _iterate(
    first: Array, agree: _Sum, weigh: _Sum, iterations: int, squash: Squash, stop_gradient: bool
) -> tuple[Array, Array]:
    def couple(history: Array) -> Array:
        # The logits are the agreement with the sum of all earlier outputs.
        return jax.nn.softmax(agree(history), axis=-1)

    def advance(_: int, history: Array) -> Array:
        return history + squash(weigh(couple(history)))

    couplings = couple(jax.lax.fori_loop(2, iterations, advance, squash(first)))
    if stop_gradient:
        couplings = jax.lax.stop_gradient(couplings)
    return squash(weigh(couplings)), couplings
