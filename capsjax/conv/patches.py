"""The direct form: patches times a matrix."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from capsjax.conv.geometry import Axis, placed
from capsjax.derivatives import with_gradient
from capsjax.fusion import added, materialized

_MOST_BLOCKS = 25  # of a kernel, in `_added_back`: each is a term to compile


def patches_conv(images: Array, kernel: Array, rows: Axis, columns: Axis) -> Array:
    """Copies out the pixels under the kernel at every position, for one matrix product.

    Its operands keep their type, so a CPU with bfloat16 instructions uses them.
    """
    wide = jnp.promote_types(images.dtype, "float32")
    product = partial(jnp.matmul, preferred_element_type=wide)

    def forward(images: Array, kernel: Array) -> Array:
        # With three leading axes, XLA would transpose the whole gradient before the product.
        patches = lax.collapse(patches_of(images, rows, columns), 0, 2)
        out = product(patches, lax.collapse(kernel, 0, 3)).astype(images.dtype)
        return out.reshape(images.shape[0], rows.outputs, columns.outputs, kernel.shape[-1])

    def gradient(images: Array, kernel: Array, out_bar: Array) -> tuple[Array, Array]:
        patches, bar = patches_of(images, rows, columns), lax.collapse(out_bar, 0, 3)
        # A few images at a time, so that the product transposes them within the cache.
        parts = _parts(*patches.shape)
        left, right = (x.reshape(parts, -1, x.shape[-1]) for x in (patches, bar))
        # Fused with the sum, the product takes twice as long.
        kernel_bar = materialized(product(left.mT, right)).sum(axis=0).reshape(kernel.shape)
        patches_bar = materialized(product(bar, lax.collapse(kernel, 0, 3).T))
        if rows.folded_taps * columns.folded_taps <= _MOST_BLOCKS:
            return _added_back(patches_bar, images.shape, rows, columns), kernel_bar
        _, scatter = jax.vjp(partial(patches_of, rows=rows, columns=columns), images.astype(wide))
        return *scatter(patches_bar.reshape(patches.shape)), kernel_bar

    overlaps = max(rows.folded_taps, columns.folded_taps) > 1
    return (with_gradient(forward, gradient) if overlaps else forward)(images, kernel)


def patches_of(images: Array, rows: Axis, columns: Axis) -> Float[Array, "batch positions inputs"]:
    batch, channels = images.shape[0], images.shape[-1]
    patches = jnp.pad(images, [(0, 0), (rows.padding,) * 2, (columns.padding,) * 2, (0, 0)])
    if rows.taps == columns.taps == 1:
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
    return lax.collapse(lax.collapse(materialized(patches), 3), 1, 3)


def _parts(batch: int, positions: int, inputs: int) -> int:
    """The most equal parts of a batch in which each has at least as many patches as inputs."""
    if not isinstance(batch, int):
        return 1
    most = min(batch, batch * positions // inputs)
    return max((count for count in range(1, most + 1) if batch % count == 0), default=1)


def _added_back(patches: Array, shape: tuple[int, ...], rows: Axis, columns: Axis) -> Array:
    """The transpose of `patches_of`, as a sum of shifted maps, where autodiff would scatter.

    The patches do not overlap within one block of stride x stride taps, so each block is a map.
    XLA's own gradient of a convolution takes up to thirty times as long on a small map.
    """
    batch, height, width, channels = shape
    tall, run = rows.stride, columns.stride * channels  # a block, with its columns and channels
    sizes = (rows.outputs, columns.outputs, rows.taps, columns.taps * channels)
    patches = patches.reshape(batch, *sizes).swapaxes(2, 3)
    whole = (batch, rows.folded_size, tall, columns.folded_size, run)

    def shifted(down: int, across: int) -> Array:
        block = patches[:, :, down * tall : (down + 1) * tall, :, across * run : (across + 1) * run]
        return placed(block, (0, down, 0, across, 0), whole)

    blocks = added(shifted(*at) for at in np.ndindex(rows.folded_taps, columns.folded_taps))
    padded = lax.collapse(lax.collapse(materialized(blocks), 3), 1, 3)
    corner = (0, -rows.padding, -columns.padding * channels)
    return placed(padded, corner, (batch, height, width * channels)).reshape(shape)
