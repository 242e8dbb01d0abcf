"""Self-attention routing, a group of inputs at a time."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax.routing.fast.groups import (
    batch_first,
    batch_last,
    over_inputs,
    poses_batch_last,
    transform,
)
from capsjax.routing.votes import summed_votes


def route(poses: Array, transforms: Array, priors: Array) -> tuple[Array, Array]:
    """The sums Σ_i c_ij û_ij and the couplings."""
    leading, (outputs, out_dim) = poses.shape[:-2], transforms.shape[2:]
    keys = batch_last(summed_votes(poses, transforms), leading) / math.sqrt(out_dim)

    def step(pose: Array, transforms: Array, priors: Array) -> tuple[Array, Array]:
        votes = transform(transforms, pose)
        couplings = jax.nn.softmax(jnp.sum(votes * keys, axis=1), axis=0) + priors[:, None]
        return couplings[:, None] * votes, couplings

    arrays = (poses_batch_last(poses, leading), transforms, priors)
    sums, couplings = over_inputs(step, arrays, outputs * out_dim)
    return batch_first(sums, leading), batch_first(couplings, leading)
