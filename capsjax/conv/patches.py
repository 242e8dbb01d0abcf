"""The direct forms: patches times a matrix, and shifted sums for one channel at a time."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from capsjax.conv.geometry import Axis, folded, under_taps


def patches_conv(images: Array, kernel: Array, rows: Axis, columns: Axis) -> Array:
    """Copies out the pixels under the kernel at every position, for one matrix product."""
    sizes = (rows.outputs + rows.folded_taps - 1, columns.outputs + columns.folded_taps - 1)
    patches = folded(images, rows, columns, sizes)
    for position, axis in ((3, columns), (1, rows)):
        taps = [
            lax.index_in_dim(
                lax.slice_in_dim(patches, start, start + axis.outputs, axis=position),
                phase,
                position + 1,
                keepdims=False,
            )
            for start, phase in (divmod(tap, axis.stride) for tap in range(axis.taps))
        ]
        patches = jnp.concatenate(taps, axis=-1)
    # With three leading axes, XLA would transpose the whole gradient before the product.
    matrix = kernel.reshape(-1, kernel.shape[-1])
    out = patches.reshape(math.prod(patches.shape[:3]), len(matrix)) @ matrix
    return out.reshape(*patches.shape[:3], kernel.shape[-1])


def depthwise_conv(images: Array, kernel: Array, rows: Axis, columns: Axis) -> Array:
    """Each output channel reads one input channel, so there is no matrix to multiply by."""
    images = jnp.repeat(images, kernel.shape[-1] // images.shape[-1], axis=-1)
    weights = kernel.reshape(-1, 1, 1, 1, kernel.shape[-1])
    first, *others = map(jnp.multiply, under_taps(images, rows, columns), weights)
    return sum(others, first)
