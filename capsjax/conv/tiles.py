"""The Fourier form: convolution in tiles, as one large matrix product per frequency.

1. Each stride x stride block of pixels moves into the channels, and so does the kernel's. That
   leaves a convolution of stride 1 with a shorter kernel.
2. The map is cut into overlapping tiles of bounded size, so the cost is linear in the pixels.
3. Tiles and kernel are transformed along rows and then columns (see `points`). At each pair of
   points, the sum over channels is one [tiles, in] x [in, out] product.
4. The products are transformed back into tiles of the output.

For 9x9 at stride 2 on a 24x24 map, that is 169 products where the direct form has 1,296.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from capsjax.conv.geometry import Axis, folded
from capsjax.conv.points import product_count, transforms

# The transforms magnify rounding, so an accelerator must not multiply in fewer bits.
_dot = partial(lax.dot_general, precision=lax.Precision.HIGHEST)
K = dict(dense=64, m=4, first=None)

class Tiling(NamedTuple):
    """`count` tiles along an axis, each of which gives `step` outputs."""

    count: int
    step: int
    taps: int

    @property
    def products(self) -> int:
        return product_count(self.step, self.taps)


def tiling(axis: Axis) -> Tiling:
    """The tiles with the fewest products. A short kernel saves too little to pay for long ones."""
    taps = axis.folded_taps
    longest = 1 if taps == 1 else K['m'] if taps <= 3 else max(12, taps)
    choices = [Tiling(-(-axis.outputs // step), step, taps) for step in range(1, longest + 1)]
    return min(choices, key=lambda tiles: tiles.count * tiles.products)


def fourier_conv(images: Array, kernel: Array, rows: Axis, columns: Axis) -> Array:
    """Points lead every array, so each transform is a small matrix times a very wide one."""
    down, across = tiling(rows), tiling(columns)
    by_row, by_column = transforms(down.step, down.taps), transforms(across.step, across.taps)
    tiles = _transform(by_row.tile, by_column.tile, _tiles(images, rows, columns))
    weights = _transform(by_row.kernel, by_column.kernel, _folded_kernel(kernel, rows, columns))
    over_channels = (((3,), (3,)), ((0, 1), (0, 1)))
    restore = partial(_transform, by_row.output, by_column.output)
    # XLA packs its right operand before it multiplies, so the smaller one goes there.
    if K['first'] if K['first'] is not None else isinstance(tiles.shape[2], int) and tiles.shape[2] < weights.shape[2]:
        out = restore(_dot(weights, tiles, over_channels)).swapaxes(2, 3)
    else:
        out = restore(_dot(tiles, weights, over_channels))
    batch, channels = images.shape[0], kernel.shape[-1]
    out = out.reshape(down.step, across.step, batch, down.count, across.count, channels)
    whole = (batch, down.count * down.step, across.count * across.step, channels)
    return out.transpose(2, 3, 0, 4, 1, 5).reshape(whole)[:, : rows.outputs, : columns.outputs]


def _tiles(images: Array, rows: Axis, columns: Axis) -> Array:
    """[row in the tile, column in the tile, image and tile, phases and channel]."""
    down, across = tiling(rows), tiling(columns)
    pixels = folded(images, rows, columns, (_extent(down), _extent(across)))
    tiles = _cut(_cut(pixels, 3, across), 1, down).transpose(2, 5, 0, 1, 4, 3, 6, 7)
    channels = rows.stride * columns.stride * images.shape[-1]
    return tiles.reshape(*tiles.shape[:2], images.shape[0] * down.count * across.count, channels)


def _extent(tiles: Tiling) -> int:
    """The pixels that `_cut` reads: whole steps, if there are several tiles."""
    overlap = tiles.taps - 1
    return tiles.count * tiles.step + overlap + (-overlap % tiles.step if tiles.count > 1 else 0)


def _cut(pixels: Array, axis: int, tiles: Tiling) -> Array:
    """Splits an axis into [tile, pixel]. A tile is its own step and the start of the next ones."""
    if tiles.count == 1:
        return jnp.expand_dims(pixels, axis)
    count, step, length = tiles.count, tiles.step, tiles.step + tiles.taps - 1
    shape = pixels.shape
    steps = pixels.reshape(*shape[:axis], shape[axis] // step, step, *shape[axis + 1 :])
    before = (slice(None),) * axis
    parts = [
        steps[*before, shift : shift + count, : length - shift * step]
        for shift in range(-(-length // step))
    ]
    return jnp.concatenate(parts, axis + 1)


def _folded_kernel(kernel: Array, rows: Axis, columns: Axis) -> Array:
    """[row, column, output channel, phases and input channel]."""
    edges = [(0, -axis.taps % axis.stride) for axis in (rows, columns)]
    shape = (rows.folded_taps, rows.stride, columns.folded_taps, columns.stride, *kernel.shape[2:])
    phases = jnp.pad(kernel, [*edges, (0, 0), (0, 0)]).reshape(shape).transpose(0, 2, 5, 1, 3, 4)
    return phases.reshape(*phases.shape[:3], -1)


def _multiply(by_row: np.ndarray, by_column: np.ndarray, x: Array) -> Array:
    """Multiplies the first axis by one matrix and the second by the other."""
    if min(by_row.shape) * min(by_column.shape) <= K['dense']:  # one pass costs less than two
        both = jnp.asarray(np.einsum("ur,vc->uvrc", by_row, by_column), x.dtype)
        return _dot(both, x, (((2, 3), (0, 1)), ((), ())))
    x = _dot(jnp.asarray(by_row, x.dtype), x, (((1,), (0,)), ((), ())))
    each = jnp.asarray(np.broadcast_to(by_column, (len(by_row), *by_column.shape)), x.dtype)
    return _dot(each, x, (((2,), (1,)), ((0,), (0,))))


# Autodiff would put the wide array on the left, and transpose it before and after.
_transform = jax.custom_vjp(_multiply, nondiff_argnums=(0, 1))
_transform.defvjp(
    lambda by_row, by_column, x: (_multiply(by_row, by_column, x), None),
    lambda by_row, by_column, _, gradient: (_multiply(by_row.T, by_column.T, gradient),),
)
