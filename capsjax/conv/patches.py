"""The direct form: patches times a matrix."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from capsjax.conv.geometry import Axis, stock_conv
from capsjax.derivatives import with_gradient
from capsjax.fusion import materialized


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
        patches, bar = patches_of(images, rows, columns), lax.collapse(out_bar, 1, 3)
        if patches.shape[1] >= patches.shape[2]:  # then an image is transposed within the cache
            # Fused with the sum, the product takes twice as long.
            kernel_bar = materialized(product(patches.mT, bar)).sum(axis=0)
        else:
            kernel_bar = product(lax.collapse(patches, 0, 2).T, lax.collapse(bar, 0, 2))
        # Adding overlapping patches back into the images takes twice as long as XLA's own form.
        stock = partial(stock_conv, kernel=kernel.astype(wide), rows=rows, columns=columns)
        (images_bar,) = jax.vjp(stock, images.astype(wide))[1](out_bar.astype(wide))
        return images_bar, kernel_bar.reshape(kernel.shape)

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
