"""Sums over the votes û_ij = W_ij u_i that never hold all the votes at once."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.routing.numerics import product

# Class capsules that start this short are far from saturation.
INIT_LENGTH = 0.1


def vote_deviation(inputs: int, outputs: int, out_dim: int, length: float = INIT_LENGTH) -> float:
    """The deviation of W at which Σ_i W_ij u_i / n has about this `length`, if all ‖u_i‖ = 1."""
    return length * outputs / math.sqrt(inputs * out_dim)


def weighted_votes(
    poses: Float[Array, "*batch inputs in_dim"],
    weights: Float[Array, "inputs in_dim outputs out_dim"],
    couplings: Float[Array, "*batch inputs outputs"],
) -> Float[Array, "*batch outputs out_dim"]:
    """s_j = Σ_i c_ij û_ij."""
    votes = product("...id,idje->...ije", poses, weights, poses.dtype)
    return jnp.sum(couplings[..., None] * votes, axis=-3)


def agreements(
    poses: Float[Array, "*batch inputs in_dim"],
    weights: Float[Array, "inputs in_dim outputs out_dim"],
    targets: Float[Array, "*batch outputs out_dim"],
) -> Float[Array, "*batch inputs outputs"]:
    """g_ij = û_ij·v_j."""
    votes = product("...id,idje->...ije", poses, weights, poses.dtype)
    return jnp.sum(votes * targets[..., None, :, :], axis=-1)
