"""Dynamic routing by agreement (Sabour, Frosst and Hinton, 2017)."""

import math
from functools import partial
from typing import Literal, get_args

import jax
import jax.export
import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.errors import unknown
from capsjax.routing.contract import RoutingOutput, check_iterations, check_votes
from capsjax.routing.dynamic_rounds import route_in_tiles
from capsjax.routing.numerics import length, product, summed_votes
from capsjax.routing.squashing import Squash, squash

DynamicPath = Literal["auto", "plain", "tiles"]
PATHS = get_args(DynamicPath)

# Tiles gain once there are enough examples to fill a vector and the votes outgrow the cache.
_LEAST_EXAMPLES = 8
_LEAST_VOTES = 2**21


def dynamic_routing(
    poses: Float[Array, "*batch inputs in_dim"],
    weights: Float[Array, "inputs in_dim outputs out_dim"],
    *,
    activations: Float[Array, "*batch inputs"] | None = None,
    iterations: int = 3,
    squash: Squash = squash,
    stop_gradient: bool = False,
    path: DynamicPath = "auto",
) -> RoutingOutput:
    """Sends each input to the outputs that agree with its vote û_ij = W_ij u_i.

    From b_ij = 0, each round computes c_ij = softmax_j(b_ij), v_j = squash(Σ_i c_ij û_ij) and
    b_ij += û_ij·v_j (the paper's Procedure 1).

    Args:
        poses: The input capsules u.
        weights: The transforms W.
        activations: Not used: a pose's length is its activation.
        iterations: How many times the output is computed.
        squash: The nonlinearity of every round.
        stop_gradient: Treat the last round's couplings as constants, so that no gradient flows
            through the earlier rounds. The outputs are the same.
        path: How to compute the same result. "plain" holds all the votes. "tiles" holds a few at
            a time, but its gradient is written by hand, so `jax.jvp` needs "plain". "auto" takes
            tiles for large layers on a CPU.
    """
    check_votes(poses, weights, activations)
    iterations = check_iterations(iterations)
    if path not in PATHS:
        raise unknown("path", path, PATHS)
    plain, tiled = (
        partial(route, iterations=iterations, squash=squash, stop_gradient=stop_gradient)
        for route in (_route_plainly, route_in_tiles)
    )
    trivial = iterations == 1 or poses.size == 0
    if trivial or path == "plain" or (path == "auto" and not _suits_tiles(poses, weights)):
        out, couplings = plain(poses, weights)
    elif path == "tiles":
        out, couplings = tiled(poses, weights)
    else:
        out, couplings = jax.lax.platform_dependent(poses, weights, cpu=tiled, default=plain)
    return RoutingOutput(out, length(out), couplings)


def _suits_tiles(poses: Array, weights: Array) -> bool:
    inputs, _, outputs, out_dim = weights.shape
    examples = math.prod(poses.shape[:-2])
    votes = examples * inputs * outputs * out_dim
    # Tiles rearrange the batch, which a mesh with explicit axes does not allow.
    if jax.export.is_symbolic_dim(votes) or any(jax.typeof(poses).sharding.spec):
        return False
    return examples >= _LEAST_EXAMPLES and votes >= _LEAST_VOTES


def _route_plainly(
    poses: Array, weights: Array, iterations: int, squash: Squash, stop_gradient: bool
) -> tuple[Array, Array]:
    dtype, outputs = poses.dtype, weights.shape[2]
    if iterations == 1:
        out = summed_votes(poses, weights) / outputs
        return squash(out), jnp.full((*poses.shape[:-1], outputs), 1 / outputs, out.dtype)
    votes = product("...id,idje->...ije", poses, weights, dtype)

    def couple(history: Array) -> Array:
        # The logits are the agreement with the sum of all earlier outputs.
        return jax.nn.softmax(product("...ije,...je->...ij", votes, history, dtype), axis=-1)

    def combine(couplings: Array) -> Array:
        return squash(product("...ij,...ije->...je", couplings, votes, dtype))

    first = squash(votes.sum(axis=-3) / outputs)
    history = jax.lax.fori_loop(2, iterations, lambda _, h: h + combine(couple(h)), first)
    couplings = couple(history)
    if stop_gradient:
        couplings = jax.lax.stop_gradient(couplings)
    return combine(couplings), couplings
