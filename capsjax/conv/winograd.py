"""Winograd's form, for small kernels: the steps of `fourier`, on tiles of at most 4x4 outputs.

A 3x3 kernel then needs 36 products where the direct form has 144. Transforms this short are
cheaper as weighted sums of slices than as matrix products, and such sums read and write images in
their own layout, so no tile is ever copied out.
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from capsjax.conv.fourier import products, transformed_kernel
from capsjax.conv.geometry import Axis, Tiling, folded
from capsjax.derivatives import with_transpose
from capsjax.fusion import materialized

Pair = tuple[np.ndarray, np.ndarray]  # [points, pixels of a tile], for the rows and the columns


def winograd_tiling(axis: Axis) -> Tiling:
    return Tiling.cheapest(axis, longest=4)


def winograd_conv(images: Array, kernel: Array, rows: Axis, columns: Axis) -> Array:
    down, across = winograd_tiling(rows), winograd_tiling(columns)
    steps = (down.step, across.step)
    inputs = (down.matrices.tile, across.matrices.tile)
    outputs = (down.matrices.output.T, across.matrices.output.T)
    # Each is the other's gradient. Autodiff would make a reduction and a padding of every term.
    to_points = with_transpose(partial(_spread, inputs, steps), partial(_collect, inputs, steps))
    to_pixels = with_transpose(partial(_collect, outputs, steps), partial(_spread, outputs, steps))
    tiles = to_points(folded(images, rows, columns, (down.extent, across.extent)))
    weights = transformed_kernel(kernel, rows, columns, down, across)
    out = products(lax.collapse(tiles, 2, 5), weights)
    out = out.reshape(*tiles.shape[:5], kernel.shape[-1])
    return to_pixels(out)[:, : rows.outputs, : columns.outputs]


def _spread(matrices: Pair, steps: tuple[int, int], pixels: Array) -> Array:
    """Transforms a tile at every step, to [point, point, batch, tile, tile, channel]."""

    def along(matrix: np.ndarray, step: int, x: Array, axis: int, to: int) -> Array:
        span = x.shape[axis] - matrix.shape[1] + 1
        taps = [lax.slice_in_dim(x, i, i + span, step, axis) for i in range(matrix.shape[1])]
        return _combined(matrix, taps, to)

    # The axes that a pass leaves alone are merged, which gives XLA fewer and longer loops.
    batch, _, width, channels = pixels.shape
    x = materialized(along(matrices[0], steps[0], lax.collapse(materialized(pixels), 2), 1, 0))
    count = x.shape[2]
    x = materialized(
        along(matrices[1], steps[1], x.reshape(len(x), batch * count, width, channels), 2, 1)
    )
    return x.reshape(*x.shape[:2], batch, count, *x.shape[3:])


def _collect(matrices: Pair, steps: tuple[int, int], points: Array) -> Array:
    """The transpose of `_spread`: back to pixels, which add up where tiles overlap."""

    def along(matrix: np.ndarray, step: int, x: Array, axis: int, source: int) -> Array:
        count, length = x.shape[axis + 1], matrix.shape[1]
        terms = jnp.unstack(x, axis=source)
        shifts = np.pad(matrix.T, [(0, -length % step), (0, 0)]).reshape(-1, step, len(matrix))
        parts = []
        for shift, part in enumerate(shifts):
            edges = [(0, 0)] * x.ndim
            edges[axis] = (shift, len(shifts) - 1 - shift)
            parts.append(jnp.pad(_combined(part, terms, axis + 1), edges))
        pixels = lax.collapse(materialized(sum(parts[1:], parts[0])), axis, axis + 2)
        return lax.slice_in_dim(pixels, 0, (count - 1) * step + length, axis=axis)

    return along(matrices[0], steps[0], along(matrices[1], steps[1], points, 3, 1), 1, 0)


def _combined(matrix: np.ndarray, terms: list[Array] | tuple[Array, ...], axis: int) -> Array:
    """A sum of `terms` for each row of weights in `matrix`, along a new `axis`."""
    others = [i for i in range(terms[0].ndim + 1) if i != axis]
    first, *rest = (
        jnp.expand_dims(term, axis) * np.expand_dims(weights, tuple(others)).astype(term.dtype)
        for weights, term in zip(matrix.T, terms, strict=True)
    )
    return sum(rest, first)
