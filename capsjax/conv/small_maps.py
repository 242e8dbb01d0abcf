"""Two forms for a strided kernel on a GPU, where the output is no larger than the kernel.

There XLA does not call cuDNN's gradients. It exchanges the roles of map and kernel, and writes out
the zeros that the stride puts between pixels, which can take forty times the multiplications.
Neither form has a stride left. Both compute in the images' own type, and so on tensor cores.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from capsjax.conv.geometry import Axis, folded, folded_kernel


def small_map_choice(rows: Axis, columns: Axis) -> str | None:
    """The form for an NVIDIA GPU, or `None` where XLA's own convolution wastes nothing."""
    outputs, taps = rows.outputs * columns.outputs, rows.taps * columns.taps
    if rows.stride == 1 or outputs > taps:
        return None
    # Folding copies far less. But it pads the kernel to whole blocks, and may leave it too large.
    blocks = rows.folded_taps * columns.folded_taps
    pays = blocks <= outputs and blocks * rows.stride * columns.stride <= 1.5 * taps
    return "folded" if pays else "sliced"


def folded_conv(images: Array, kernel: Array, rows: Axis, columns: Axis) -> Array:
    """Moves each stride x stride block into the channels, for XLA's convolution of stride 1."""
    blocks = folded(images, rows, columns, (rows.folded_size, columns.folded_size))
    kernel = folded_kernel(kernel, rows, columns)
    return lax.conv_general_dilated(
        blocks, kernel, (1, 1), "VALID", dimension_numbers=("NHWC", "HWOI", "NHWC")
    )


def sliced_conv(images: Array, kernel: Array, rows: Axis, columns: Axis) -> Array:
    """Slices out each of the few outputs' pixels, for one matrix product."""

    def windows(x: Array, along: Axis, axis: int, to: int) -> Array:
        starts = range(0, along.outputs * along.stride, along.stride)
        return jnp.stack([lax.slice_in_dim(x, i, i + along.taps, axis=axis) for i in starts], to)

    padded = jnp.pad(images, [(0, 0), (rows.padding,) * 2, (columns.padding,) * 2, (0, 0)])
    patches = windows(windows(padded, rows, 1, 1), columns, 3, 2)
    return jnp.tensordot(patches, kernel, 3)
