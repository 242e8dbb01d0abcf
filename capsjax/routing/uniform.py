"""Uniform routing: the control that shows what routing adds."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.routing.contract import RoutingOutput, check_votes
from capsjax.routing.numerics import length, summed_votes
from capsjax.routing.squashing import Squash, squash


def uniform_routing(
    poses: Float[Array, "*batch inputs in_dim"],
    weights: Float[Array, "inputs in_dim outputs out_dim"],
    *,
    activations: Float[Array, "*batch inputs"] | None = None,
    squash: Squash = squash,
) -> RoutingOutput:
    """v_j = squash(Σ_i W_ij u_i / n), which is dynamic routing's first round.

    `activations` are not used: a pose's length is its activation.
    """
    check_votes(poses, weights, activations)
    outputs = weights.shape[2]
    out = squash(summed_votes(poses, weights) / outputs)
    couplings = jnp.full((*poses.shape[:-1], outputs), 1 / outputs, out.dtype)
    return RoutingOutput(out, length(out), couplings)
