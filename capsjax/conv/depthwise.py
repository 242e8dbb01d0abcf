"""Shifted sums, for a convolution in which each output channel reads one input channel."""

import itertools
import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from capsjax.conv.geometry import Axis, folded
from capsjax.derivatives import with_gradient
from capsjax.fusion import added, materialized

Blocks = Float[Array, "batch height width down across channels"]

_PARTS = 8  # of a batch, whose products are added before any is stored


def depthwise_conv(images: Array, kernel: Array, rows: Axis, columns: Axis) -> Array:
    """y = Σ_t w_t · shift_t(x), over the kernel's taps t. There is no matrix to multiply by."""
    channels, taps = kernel.shape[-1], [*itertools.product(_used(rows), _used(columns))]
    images = jnp.repeat(images, channels // images.shape[-1], axis=-1)
    blocks = folded(images, rows, columns, (rows.folded_size, columns.folded_size))
    blocks = materialized(blocks.reshape(*blocks.shape[:3], rows.stride, columns.stride, channels))

    def shifted(blocks: Blocks, row: int, column: int) -> Array:
        (top, down), (left, across) = divmod(row, rows.stride), divmod(column, columns.stride)
        return blocks[:, top : top + rows.outputs, left : left + columns.outputs, down, across]

    def forward(blocks: Blocks, kernel: Array) -> Array:
        return materialized(added(shifted(blocks, *t) * kernel[None, None, *t] for t in taps))

    def gradient(blocks: Blocks, kernel: Array, out_bar: Array) -> tuple[Blocks, Array]:
        # x̄ = Σ_t w_t · shift_−t(ȳ), as slices of one padded ȳ. JAX would pad ȳ for every tap.
        tall, wide = rows.folded_taps - 1, columns.folded_taps - 1
        padded = materialized(jnp.pad(out_bar, [(0, 0), (tall, tall), (wide, wide), (0, 0)]))
        height, width = blocks.shape[1:3]
        phases = [jnp.zeros_like(blocks[:, :, :, 0, 0])] * (rows.stride * columns.stride)
        for row, column in taps:
            (top, down), (left, across) = divmod(row, rows.stride), divmod(column, columns.stride)
            back = padded[:, tall - top : tall - top + height, wide - left : wide - left + width]
            phases[down * columns.stride + across] += back * kernel[None, None, row, column]
        blocks_bar = jnp.stack([materialized(x) for x in phases], 3).reshape(blocks.shape)

        # w̄_t = Σ shift_t(x) · ȳ. XLA stores what it reduces, so most of the sum is done before.
        def weight_bar(row: int, column: int) -> Array:
            if (row, column) not in taps:
                return jnp.zeros_like(out_bar, shape=(channels,))
            parts = jnp.split(shifted(blocks, row, column) * out_bar, math.gcd(len(blocks), _PARTS))
            return materialized(added(parts)).reshape(-1, channels).sum(0)

        kernel_bar = jnp.stack([weight_bar(*t) for t in np.ndindex(kernel.shape[:2])])
        return blocks_bar, kernel_bar.reshape(kernel.shape)

    return with_gradient(forward, gradient)(blocks, kernel)


def _used(axis: Axis) -> list[int]:
    """The taps that ever meet the image (at least one). Every term costs time to compile."""
    starts = np.arange(axis.outputs) * axis.stride - axis.padding
    meets = [((starts + tap >= 0) & (starts + tap < axis.size)).any() for tap in range(axis.taps)]
    return np.flatnonzero(meets).tolist() or [0]
