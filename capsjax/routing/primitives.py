"""The two sums over the votes û_ij = W_ij u_i from which a routing of your own is made.

Neither holds the votes, in its value or its gradient, and both have derivatives of any order.
Weights without the axis of inputs are shared by all inputs.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.routing.contract import check_votes, with_leading_axes
from capsjax.routing.fast import primitives as fast
from capsjax.routing.votes import Transforms


def agreement(
    poses: Float[Array, "*batch inputs in_dim"],
    weights: Transforms,
    outputs: Float[Array, "*#batch outputs out_dim"],
) -> Float[Array, "*batch inputs outputs"]:
    """û_ij·v_j, for the output poses v, which the examples may share."""
    check_votes(poses, weights, None)
    axes = {"outputs": weights.shape[-2], "out_dim": weights.shape[-1]}
    outputs = with_leading_axes("outputs", jnp.asarray(outputs), poses.shape[:-2], **axes)
    return fast.agreement(poses, weights, outputs)


def weighted_sum(
    poses: Float[Array, "*batch inputs in_dim"],
    weights: Transforms,
    couplings: Float[Array, "*#batch inputs outputs"],
) -> Float[Array, "*batch outputs out_dim"]:
    """Σ_i c_ij û_ij, for the couplings c, which the examples may share."""
    check_votes(poses, weights, None)
    axes = {"inputs": poses.shape[-2], "outputs": weights.shape[-2]}
    couplings = with_leading_axes("couplings", jnp.asarray(couplings), poses.shape[:-2], **axes)
    return fast.weighted_sum(poses, weights, couplings)
