"""Dynamic routing by agreement (Sabour, Frosst and Hinton, 2017)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.routing.contract import RoutingOutput, check_iterations, check_votes
from capsjax.routing.numerics import length, product
from capsjax.routing.squashing import Squash, squash


def dynamic_routing(
    poses: Float[Array, "*batch inputs in_dim"],
    weights: Float[Array, "inputs in_dim outputs out_dim"],
    *,
    activations: Float[Array, "*batch inputs"] | None = None,
    iterations: int = 3,
    squash: Squash = squash,
    stop_gradient: bool = False,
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
    """
    check_votes(poses, weights, activations)
    check_iterations(iterations)
    dtype, outputs = poses.dtype, weights.shape[2]
    votes = product("...id,idje->...ije", poses, weights, dtype)

    def couple(history: Array) -> Array:
        # The logits are the agreement with the sum of all earlier outputs.
        return jax.nn.softmax(product("...ije,...je->...ij", votes, history, dtype), axis=-1)

    def combine(couplings: Array) -> Array:
        return squash(product("...ij,...ije->...je", couplings, votes, dtype))

    out = squash(votes.sum(axis=-3) / outputs)
    couplings = jnp.full(votes.shape[:-1], 1 / outputs, votes.dtype)
    if iterations > 1:
        history = jax.lax.fori_loop(2, iterations, lambda _, h: h + combine(couple(h)), out)
        couplings = couple(history)
        if stop_gradient:
            couplings = jax.lax.stop_gradient(couplings)
        out = combine(couplings)
    return RoutingOutput(out, length(out), couplings)
