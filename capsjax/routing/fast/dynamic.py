"""Dynamic routing in tiles for large layers on a CPU, and on the whole votes otherwise."""

import math

import jax
import jax.export
import jax.numpy as jnp
from jaxtyping import Array

from capsjax.routing.fast.dynamic_iterations import route_in_tiles
from capsjax.routing.fast.platforms import by_platform
from capsjax.routing.numerics import product
from capsjax.routing.squashing import Squash
from capsjax.routing.votes import all_votes, summed_votes

# Tiles gain once there are enough examples to fill a vector and the votes outgrow the cache.
_LEAST_EXAMPLES = 8
_LEAST_VOTES = 2**21


def route(
    poses: Array,
    weights: Array,
    iterations: int,
    squash: Squash,
    stop_gradient: bool,
    *,
    always_tiles: bool,
) -> tuple[Array, Array]:
    """The output poses and the couplings."""
    if iterations == 1 or poses.size == 0:
        outputs = weights.shape[2]
        sums = summed_votes(poses, weights) / outputs
        return squash(sums), jnp.full((*poses.shape[:-1], outputs), 1 / outputs, sums.dtype)

    def compute(tiles: bool) -> tuple[Array, Array]:
        form = route_in_tiles if tiles else _route_on_votes
        return form(poses, weights, iterations, squash, stop_gradient)

    on_cpu = always_tiles or _suits_tiles(poses, weights)
    return by_platform(compute, cpu=on_cpu, default=always_tiles)


def _suits_tiles(poses: Array, weights: Array) -> bool:
    inputs, _, outputs, out_dim = weights.shape
    examples = math.prod(poses.shape[:-2])
    votes = examples * inputs * outputs * out_dim
    # Tiles rearrange the batch, which a mesh with explicit axes does not allow.
    if jax.export.is_symbolic_dim(votes) or any(jax.typeof(poses).sharding.spec):
        return False
    return examples >= _LEAST_EXAMPLES and votes >= _LEAST_VOTES


def _route_on_votes(
    poses: Array, weights: Array, iterations: int, squash: Squash, stop_gradient: bool
) -> tuple[Array, Array]:
    dtype, votes = poses.dtype, all_votes(poses, weights)

    def couple(history: Array) -> Array:
        # The logits are the agreement with the sum of all earlier outputs.
        return jax.nn.softmax(product("...ije,...je->...ij", votes, history, dtype), axis=-1)

    def combine(couplings: Array) -> Array:
        return squash(product("...ij,...ije->...je", couplings, votes, dtype))

    first = squash(votes.sum(axis=-3) / weights.shape[2])
    history = jax.lax.fori_loop(2, iterations, lambda _, h: h + combine(couple(h)), first)
    couplings = couple(history)
    if stop_gradient:
        couplings = jax.lax.stop_gradient(couplings)
    return combine(couplings), couplings
