"""Self-attention routing, a group of inputs at a time."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax.fusion import materialized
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
        # Stored, or the softmax's gradient would be computed anew for each element of a vote.
        votes = materialized(transform(transforms, pose))
        logits = materialized(jnp.sum(votes * keys, axis=1))
        couplings = materialized(jax.nn.softmax(logits, axis=0) + priors[:, None])
        return couplings[:, None] * votes, couplings

    arrays = (poses_batch_last(poses, leading), transforms, priors)
    sums, couplings = over_inputs(step, arrays, outputs * out_dim)
    return batch_first(sums, leading), batch_first(couplings, leading)
