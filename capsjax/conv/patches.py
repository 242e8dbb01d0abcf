"""The direct forms: patches times a matrix, and shifted sums for one channel at a time."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from capsjax.conv.fusion import materialized
from capsjax.conv.geometry import Axis, folded


def patches_conv(images: Array, kernel: Array, rows: Axis, columns: Axis) -> Array:
    """Copies out the pixels under the kernel at every position, for one matrix product."""
    batch, channels = images.shape[0], images.shape[-1]
    patches = jnp.pad(images, [(0, 0), (rows.padding,) * 2, (columns.padding,) * 2, (0, 0)])
    if kernel.shape[:2] == (1, 1):
        patches = patches[:, :: rows.stride, :: columns.stride]
    else:
        # Columns and channels count as one axis, so that a patch's row is one run of memory.
        corners = np.indices((rows.outputs, columns.outputs)).transpose(1, 2, 0)
        patches = lax.gather(
            lax.collapse(materialized(patches), 2),
            corners * (rows.stride, columns.stride * channels),
            lax.GatherDimensionNumbers((0, 3, 4), collapsed_slice_dims=(), start_index_map=(1, 2)),
            slice_sizes=(batch, rows.taps, columns.taps * channels),
            mode="promise_in_bounds",
        )
    # With three leading axes, XLA would transpose the whole gradient before the product.
    out = lax.collapse(lax.collapse(materialized(patches), 3), 0, 3) @ lax.collapse(kernel, 0, 3)
    return out.reshape(batch, rows.outputs, columns.outputs, kernel.shape[-1])


def depthwise_conv(images: Array, kernel: Array, rows: Axis, columns: Axis) -> Array:
    """Each output channel reads one input channel, so there is no matrix to multiply by."""
    channels = kernel.shape[-1]
    images = jnp.repeat(images, channels // images.shape[-1], axis=-1)
    sizes = (rows.outputs + rows.folded_taps - 1, columns.outputs + columns.folded_taps - 1)
    blocks = folded(images, rows, columns, sizes)
    blocks = materialized(blocks.reshape(*blocks.shape[:3], rows.stride, columns.stride, channels))

    def term(row: int, column: int) -> Array:
        (top, down), (left, across) = divmod(row, rows.stride), divmod(column, columns.stride)
        pixels = blocks[:, top : top + rows.outputs, left : left + columns.outputs, down, across]
        return pixels * kernel[None, None, row, column]

    first, *others = (term(row, column) for row in _used(rows) for column in _used(columns))
    return materialized(sum(others, first))


def _used(axis: Axis) -> list[int]:
    """The taps that ever meet the image (at least one). Every term costs time to compile."""
    starts = np.arange(axis.outputs) * axis.stride - axis.padding
    meets = [((starts + tap >= 0) & (starts + tap < axis.size)).any() for tap in range(axis.taps)]
    return np.flatnonzero(meets).tolist() or [0]
