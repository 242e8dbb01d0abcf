"""Dynamic routing by agreement (Sabour, Frosst and Hinton, 2017)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.routing.contract import (
    RoutingOutput,
    RoutingPath,
    check_iterations,
    check_path,
    check_squash,
    check_votes,
)
from capsjax.routing.fast import dynamic as fast
from capsjax.routing.masks import Mask, check_mask, kept
from capsjax.routing.numerics import length, product
from capsjax.routing.squashing import Squash, squash
from capsjax.routing.votes import Transforms, all_votes


def dynamic_routing(
    poses: Float[Array, "*batch inputs in_dim"],
    weights: Transforms,
    *,
    activations: Float[Array, "*batch inputs"] | None = None,
    mask: Mask = None,
    iterations: int = 3,
    squash: Squash = squash,
    stop_gradient: bool = False,
    path: RoutingPath = "auto",
) -> RoutingOutput:
    """Sends each input to the outputs that agree with its vote û_ij = W_ij u_i.

    From b_ij = 0, each iteration computes c_ij = softmax_j(b_ij), v_j = squash(Σ_i c_ij û_ij) and
    b_ij += û_ij·v_j (the paper's Procedure 1).

    Args:
        poses: The input capsules u.
        weights: The transforms W. Without the axis of inputs, all inputs share them.
        activations: Not used: a pose's length is its activation.
        mask: The inputs to keep, by default all.
        iterations: How many times the output is computed.
        squash: The nonlinearity of every iteration.
        stop_gradient: Treat the last iteration's couplings as constants, so that no gradient flows
            through the earlier iterations. The outputs are the same.
        path: "plain" for the equations in stock JAX, or "auto" for a faster form of them. For large
            layers on a CPU that has a hand-written gradient, and `jax.jvp` fails on it.
    """
    check_votes(poses, weights, activations)
    check_squash(squash)
    iterations = check_iterations(iterations)
    mask = check_mask(poses, mask)
    route = _equations if check_path(path) == "plain" else fast.route
    out, couplings = route(kept(poses, mask), weights, iterations, squash, stop_gradient)
    return RoutingOutput(out, length(out), kept(couplings, mask))


def _equations(
    poses: Array, weights: Array, iterations: int, squash: Squash, stop_gradient: bool
) -> tuple[Array, Array]:
    votes = all_votes(poses, weights)

    def combine(couplings: Array) -> Array:
        return squash(product("...ij,...ije->...je", couplings, votes, poses.dtype))

    def reassign(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        logits, couplings = state
        logits += product("...ije,...je->...ij", votes, combine(couplings), poses.dtype)
        return logits, jax.nn.softmax(logits, axis=-1)

    zeros = jnp.zeros_like(votes[..., 0])
    _, couplings = jax.lax.fori_loop(1, iterations, reassign, (zeros, zeros + 1 / votes.shape[-2]))
    if stop_gradient:
        couplings = jax.lax.stop_gradient(couplings)
    return combine(couplings), couplings
