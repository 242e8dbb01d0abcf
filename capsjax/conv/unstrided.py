"""Two forms for a large strided kernel on an accelerator, which compute in the images' own type.

Each moves stride x stride blocks of pixels into the channels. The convolution then has stride 1,
so its gradient is no longer one over a dilated map, for which cuDNN is slow.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from capsjax.conv.geometry import Axis, folded, folded_kernel
from capsjax.fusion import added


def folded_conv(images: Array, kernel: Array, rows: Axis, columns: Axis) -> Array:
    """XLA's own convolution of the blocks."""
    blocks, kernel = _blocks(images, rows, columns), folded_kernel(kernel, rows, columns)
    return lax.conv_general_dilated(
        blocks, kernel, (1, 1), "VALID", dimension_numbers=("NHWC", "HWOI", "NHWC")
    )


def banded_conv(images: Array, kernel: Array, rows: Axis, columns: Axis) -> Array:
    """Patches along the columns alone, then one matrix product for each row of the kernel."""
    # With the rows first, each product reads one run of memory.
    blocks = _blocks(images, rows, columns).swapaxes(0, 1)
    shifts = [blocks[:, :, tap : tap + columns.outputs] for tap in range(columns.folded_taps)]
    bands = jnp.concatenate(shifts, axis=-1)
    matrices = lax.collapse(folded_kernel(kernel, rows, columns).mT, 1, 3)
    wide = jnp.promote_types(images.dtype, "float32")
    out = added(
        (bands[tap : tap + rows.outputs] @ matrices[tap]).astype(wide)
        for tap in range(rows.folded_taps)
    )
    return out.swapaxes(0, 1).astype(images.dtype)


def _blocks(images: Array, rows: Axis, columns: Axis) -> Array:
    return folded(images, rows, columns, (rows.folded_size, columns.folded_size))
