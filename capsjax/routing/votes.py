"""The votes û_ij = W_ij u_i, which each input casts for each output."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.routing.numerics import product

# Class capsules that start this short are far from saturation.
INIT_LENGTH = 0.1


def vote_deviation(inputs: int, outputs: int, out_dim: int, length: float = INIT_LENGTH) -> float:
    """The deviation of W at which Σ_i W_ij u_i / n has about this `length`, if all ‖u_i‖ = 1."""
    return length * outputs / math.sqrt(inputs * out_dim)


def init_vote_weights(
    key: Array,
    inputs: int,
    in_dim: int,
    outputs: int,
    out_dim: int,
    *,
    length: float = INIT_LENGTH,
    scale: float | None = None,
) -> Float[Array, "inputs in_dim outputs out_dim"]:
    """Normal transforms W, whose first sums are about this `length`, or of deviation `scale`."""
    scale = vote_deviation(inputs, outputs, out_dim, length) if scale is None else scale
    return scale * jax.random.normal(key, (inputs, in_dim, outputs, out_dim), jnp.float32)


def all_votes(
    poses: Float[Array, "*batch inputs in_dim"],
    weights: Float[Array, "inputs in_dim outputs out_dim"],
) -> Float[Array, "*batch inputs outputs out_dim"]:
    """û_ij for every i and j."""
    return product("...id,idje->...ije", poses, weights, poses.dtype)


@jax.jit  # which keeps it whole in a traced program, where FLOPs are counted
def summed_votes(
    poses: Float[Array, "*batch inputs in_dim"],
    weights: Float[Array, "inputs in_dim outputs out_dim"],
) -> Float[Array, "*batch outputs out_dim"]:
    """U_j = Σ_i W_ij u_i, as one matrix product that never forms the votes."""
    inputs, in_dim, outputs, out_dim = weights.shape
    batch = poses.shape[:-2]
    flat_poses = poses.reshape(*batch, inputs * in_dim)
    flat_weights = weights.reshape(inputs * in_dim, outputs * out_dim)
    total = product("...k,kl->...l", flat_poses, flat_weights, poses.dtype)
    return total.reshape(*batch, outputs, out_dim)
