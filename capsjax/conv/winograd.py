"""Winograd's form, for small kernels: the steps of `fourier`, on tiles of at most 4 outputs a side.

A 3x3 kernel then needs 36 products where the direct form has 144, and a 3x3x3 kernel 216 where it
has 1,728. Transforms this short are cheaper as weighted sums of slices than as matrix products,
and such sums read and write images in their own layout, so no tile is ever copied out.
"""

from collections.abc import Sequence
from functools import partial, reduce

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from capsjax.conv.fourier import products, transform
from capsjax.conv.geometry import Axis, Tiling, folded, folded_kernel, placed
from capsjax.derivatives import with_transpose
from capsjax.fusion import added, materialized

Matrices = Sequence[np.ndarray]  # [points, pixels of a tile], for each axis of space


def winograd_tiling(axis: Axis) -> Tiling:
    return Tiling.cheapest(axis, longest=4)


def winograd_conv(images: Array, kernel: Array, rows: Axis, columns: Axis) -> Array:
    down, across = winograd_tiling(rows), winograd_tiling(columns)
    pixels = folded(images, rows, columns, (down.extent, across.extent))
    out = _in_tiles(pixels, folded_kernel(kernel, rows, columns), (down, across))
    return out[:, : rows.outputs, : columns.outputs]


def winograd_volume_conv(volumes: Array, kernel: Array, axes: Sequence[Axis]) -> Array:
    """The same along three axes, at stride 1."""
    tilings = [*map(winograd_tiling, axes)]
    shape = (len(volumes), *(x.extent for x in tilings), volumes.shape[-1])
    out = _in_tiles(placed(volumes, (0, *(x.padding for x in axes), 0), shape), kernel, tilings)
    return out[:, *(slice(x.outputs) for x in axes)]


def _in_tiles(
    pixels: Float[Array, "batch *extents in"],
    kernel: Float[Array, "*taps in out"],
    tilings: Sequence[Tiling],
) -> Float[Array, "batch *space out"]:
    steps, (*outer, last) = [x.step for x in tilings], [x.matrices.kernel for x in tilings]
    inputs, outputs = [x.matrices.tile for x in tilings], [x.matrices.output.T for x in tilings]
    # Each is the other's gradient. Autodiff would make a reduction and a padding of every term.
    to_points = with_transpose(partial(_spread, inputs, steps), partial(_collect, inputs, steps))
    to_pixels = with_transpose(partial(_collect, outputs, steps), partial(_spread, outputs, steps))
    tiles = to_points(pixels)
    weights = transform(reduce(np.kron, outer), last, lax.collapse(materialized(kernel), 0, -3))
    out = products(tiles.reshape(*weights.shape[:2], -1, tiles.shape[-1]), weights)
    return to_pixels(out.reshape(*tiles.shape[:-1], kernel.shape[-1]))


def _spread(
    matrices: Matrices, steps: Sequence[int], x: Float[Array, "batch *space channels"]
) -> Float[Array, "points batch *tiles channels"]:
    """Transforms a tile at every step, one axis after another."""
    x = materialized(x)[None]
    for axis, (matrix, step) in enumerate(zip(matrices, steps, strict=True), 2):
        # The axes that a pass leaves alone are merged, which gives XLA fewer and longer loops.
        flat = lax.collapse(lax.collapse(x, axis + 1), 1, axis)
        span = flat.shape[2] - matrix.shape[1] + 1
        taps = [lax.slice_in_dim(flat, i, i + span, step, 2) for i in range(matrix.shape[1])]
        out = materialized(_combined(matrix, taps, 1))
        x = out.reshape(len(x) * len(matrix), *x.shape[1:axis], out.shape[3], *x.shape[axis + 1 :])
    return x


def _collect(
    matrices: Matrices, steps: Sequence[int], x: Float[Array, "points batch *tiles channels"]
) -> Float[Array, "batch *space channels"]:
    """The transpose of `_spread`: back to pixels, which add up where tiles overlap."""
    for axis, (matrix, step) in reversed([*enumerate(zip(matrices, steps, strict=True), 2)]):
        count, (points, length) = x.shape[axis], matrix.shape
        terms = jnp.unstack(x.reshape(len(x) // points, points, *x.shape[1:]), axis=1)
        shifts = np.pad(matrix.T, [(0, -length % step), (0, 0)]).reshape(-1, step, points)
        parts = []
        for shift, part in enumerate(shifts):
            edges = [(0, 0)] * (x.ndim + 1)
            edges[axis] = (shift, len(shifts) - 1 - shift)
            parts.append(jnp.pad(_combined(part, terms, axis + 1), edges))
        pixels = lax.collapse(materialized(added(parts)), axis, axis + 2)
        x = lax.slice_in_dim(pixels, 0, (count - 1) * step + length, axis=axis)
    return x[0]


def _combined(matrix: np.ndarray, terms: Sequence[Array], axis: int) -> Array:
    """A sum of `terms` for each row of weights in `matrix`, along a new `axis`."""
    others = tuple(i for i in range(terms[0].ndim + 1) if i != axis)
    return added(
        jnp.expand_dims(term, axis) * np.expand_dims(weights, others).astype(term.dtype)
        for weights, term in zip(matrix.T, terms, strict=True)
    )
