"""Convolution as patches times a matrix."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array


def patches_conv(images: Array, kernel: Array, stride: int) -> Array:
    """An unpadded convolution."""
    for axis in (2, 1):
        taps = kernel.shape[axis - 1]
        span = images.shape[axis] - taps + 1
        shifted = [lax.slice_in_dim(images, i, i + span, stride, axis) for i in range(taps)]
        images = jnp.concatenate(shifted, axis=-1)
    return images @ kernel.reshape(-1, kernel.shape[-1])
