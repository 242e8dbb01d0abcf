"""The votes û_ij = W_ij u_i, which each input casts for each output."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.routing.numerics import product, widen

# One W_ij for each input, or one W_j that all inputs share, however many there are.
Transforms = Float[Array, "inputs in_dim outputs out_dim"] | Float[Array, "in_dim outputs out_dim"]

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
    shared: bool = False,
) -> Transforms:
    """Normal transforms W, whose first sums are about this `length`, or of deviation `scale`."""
    scale = vote_deviation(inputs, outputs, out_dim, length) if scale is None else scale
    shape = (in_dim, outputs, out_dim) if shared else (inputs, in_dim, outputs, out_dim)
    return scale * jax.random.normal(key, shape, jnp.float32)


def is_shared(weights: Transforms) -> bool:
    return weights.ndim == 3


def all_votes(
    poses: Float[Array, "*batch inputs in_dim"],
    weights: Transforms,
) -> Float[Array, "*batch inputs outputs out_dim"]:
    """û_ij for every i and j."""
    subscripts = "...id,dje->...ije" if is_shared(weights) else "...id,idje->...ije"
    return product(subscripts, poses, weights, poses.dtype)


@jax.jit  # which keeps it whole in a traced program, where FLOPs are counted
def summed_votes(
    poses: Float[Array, "*batch inputs in_dim"],
    weights: Transforms,
) -> Float[Array, "*batch outputs out_dim"]:
    """U_j = Σ_i W_ij u_i, as one matrix product that never forms the votes."""
    if is_shared(weights):  # U_j = W_j Σ_i u_i
        return product("...d,dje->...je", widen(poses).sum(axis=-2), weights, poses.dtype)
    inputs, in_dim, outputs, out_dim = weights.shape
    batch = poses.shape[:-2]
    flat_poses = poses.reshape(*batch, inputs * in_dim)
    flat_weights = weights.reshape(inputs * in_dim, outputs * out_dim)
    total = product("...k,kl->...l", flat_poses, flat_weights, poses.dtype)
    return total.reshape(*batch, outputs, out_dim)
