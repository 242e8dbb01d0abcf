"""The direct form for a GPU's tensor cores, where XLA's own convolution uses them badly."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from capsjax.conv.geometry import Axis
from capsjax.conv.patches import patches_of

_ALIGNMENT = 8  # cuBLAS's fast kernels need rows that start at a multiple of 16 bytes


def gathered_conv(images: Array, kernel: Array, rows: Axis, columns: Axis) -> Array:
    """One matrix product of the patches, in the images' own type."""
    patches = lax.collapse(patches_of(images, rows, columns), 0, 2)
    spare = (0, -patches.shape[1] % _ALIGNMENT)
    out = jnp.pad(patches, [(0, 0), spare]) @ jnp.pad(lax.collapse(kernel, 0, 3), [spare, (0, 0)])
    return out.reshape(images.shape[0], rows.outputs, columns.outputs, kernel.shape[-1])
