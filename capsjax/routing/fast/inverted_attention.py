"""An iteration of inverted attention routing, without holding all the votes."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax.routing.fast.groups import batch_first, batch_last, over_inputs, transform, transposed
from capsjax.routing.numerics import product


def summed(poses: Array, transforms: Array, outputs: Array | None) -> tuple[Array, Array]:
    """Σ_i c_ij û_ij and the couplings. Without `outputs`, the sum is one matrix product."""
    leading, (inputs, side, count, _) = poses.shape[:-2], transforms.shape
    if outputs is None:
        matrices = poses.reshape(*leading, inputs, side, side)
        sums = product("...ipk,ikjq->...jpq", matrices, transforms, poses.dtype) / count
        uniform = jnp.full_like(sums, 1 / count, shape=(*leading, inputs, count))
        return sums.reshape(*leading, count, side**2), uniform

    # The product below is a plain one if poses and votes are transposed meanwhile.
    keys = batch_last(transposed(outputs), leading) / side

    def step(pose: Array, transforms: Array) -> tuple[Array, Array]:
        votes = transform(transforms, pose.reshape(side, side * keys.shape[-1])).reshape(keys.shape)
        couplings = jax.nn.softmax(jnp.sum(votes * keys, axis=1), axis=0)
        return couplings[:, None] * votes, couplings

    arrays = (batch_last(transposed(poses), leading), transforms)
    sums, couplings = over_inputs(step, arrays, count * side**2)
    return transposed(batch_first(sums, leading)), batch_first(couplings, leading)
