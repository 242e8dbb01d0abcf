"""Shifted sums, for a convolution in which each output channel reads one input channel."""

import itertools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from capsjax.conv.geometry import Axis, placed
from capsjax.derivatives import with_gradient
from capsjax.fusion import added, materialized

_PARTS = 16  # of a batch, whose products are added before any is stored


def depthwise_conv(images: Array, kernel: Array, rows: Axis, columns: Axis) -> Array:
    """y = Σ_t w_t · shift_t(x), over the kernel's taps t. There is no matrix to multiply by."""
    taps = [*itertools.product(_used(rows), _used(columns))]

    def forward(images: Array, kernel: Array) -> Array:
        padded = _padded(images, rows, columns)
        terms = (
            padded[:, rows.under(row), columns.under(column)] * kernel[None, None, row, column]
            for row, column in taps
        )
        return materialized(added(terms))

    def gradient(images: Array, kernel: Array, out_bar: Array) -> tuple[Array, Array]:
        images_bar = _images_bar(out_bar, kernel, taps, rows, columns)
        return images_bar, _kernel_bar(out_bar, _padded(images, rows, columns), rows, columns)

    images = jnp.repeat(images, kernel.shape[-1] // images.shape[-1], axis=-1)
    return with_gradient(forward, gradient)(images, kernel)


def _images_bar(
    out_bar: Array, kernel: Array, taps: list[tuple[int, int]], rows: Axis, columns: Axis
) -> Array:
    """x̄ = Σ_t w_t · shift_−t(ȳ), as slices of one padded ȳ. JAX would pad ȳ for every tap.

    A tap reaches only one pixel in each block of stride x stride, so each has a sum of its own.
    """
    batch, channels, stride = out_bar.shape[0], out_bar.shape[-1], rows.stride
    height, width = (-(-axis.size // stride) for axis in (rows, columns))
    tall, wide = ((axis.taps - 1 - axis.padding) // stride for axis in (rows, columns))
    spare = -(-rows.padding // stride)
    shape = (batch, tall + height + spare, wide + width + spare, channels)
    padded = materialized(placed(out_bar, (0, tall, wide, 0), shape))
    phases = [jnp.zeros_like(padded[:, :height, :width])] * stride**2
    for row, column in taps:
        top, down = divmod(row - rows.padding, stride)
        left, across = divmod(column - columns.padding, stride)
        back = padded[:, tall - top : tall - top + height, wide - left : wide - left + width]
        phases[down * stride + across] += back * kernel[None, None, row, column]
    blocks = jnp.stack([materialized(x) for x in phases], 3)
    blocks = blocks.reshape(batch, height, width, stride, stride, channels).swapaxes(2, 3)
    return lax.collapse(lax.collapse(blocks, 3, 5), 1, 3)[:, : rows.size, : columns.size]


def _kernel_bar(out_bar: Array, padded: Array, rows: Axis, columns: Axis) -> Array:
    """w̄ = Σ window(x) · ȳ. XLA stores what it reduces, so most of the sum is done before."""
    corners = np.indices((rows.outputs, columns.outputs)).transpose(1, 2, 0) * rows.stride
    window, batch = (rows.taps, columns.taps, padded.shape[-1]), max(len(padded), 1)
    count = -(-batch // _PARTS)
    numbers = lax.GatherDimensionNumbers((0, 3, 4, 5), (), start_index_map=(1, 2))

    def products(start: int) -> Array:
        part, bar = padded[start : start + count], out_bar[start : start + count, :, :, None, None]
        x = lax.gather(part, corners, numbers, (len(part), *window), mode="promise_in_bounds") * bar
        return placed(x, (0,) * x.ndim, (count, *x.shape[1:]))

    sums = materialized(added(map(products, range(0, batch, count))))
    return lax.collapse(lax.collapse(sums, 3), 0, 3).sum(0).reshape(*window[:2], 1, -1)


def _padded(images: Array, rows: Axis, columns: Axis) -> Array:
    edges = [(0, 0), (rows.padding,) * 2, (columns.padding,) * 2, (0, 0)]
    return materialized(jnp.pad(images, edges))


def _used(axis: Axis) -> list[int]:
    """The taps that ever meet the image (at least one). Every term costs time to compile."""
    starts = np.arange(axis.outputs) * axis.stride - axis.padding
    meets = [((starts + tap >= 0) & (starts + tap < axis.size)).any() for tap in range(axis.taps)]
    return np.flatnonzero(meets).tolist() or [0]
