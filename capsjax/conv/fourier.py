"""The Fourier form, for large kernels: one large matrix product per frequency.

1. Each stride x stride block of pixels moves into the channels, and so does the kernel's. That
   leaves a convolution of stride 1 with a shorter kernel.
2. The map is cut into overlapping tiles of bounded size, so the cost is linear in the pixels.
3. Tiles and kernel are transformed along rows and then columns (see `toom_cook`). At each pair of
   points, the sum over channels is one [tiles, in] x [in, out] product.
4. The products are transformed back into tiles of the output.

For 9x9 at stride 2 on a 24x24 map, that is 169 products where the direct form has 1,296.
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from capsjax.conv.geometry import Axis, Tiling, folded_kernel
from capsjax.conv.tiles import cut_into_tiles, joined_tiles
from capsjax.derivatives import with_transpose
from capsjax.fusion import materialized

# Real points magnify rounding, so an accelerator must not multiply in fewer bits.
_dot = partial(lax.dot_general, precision=lax.Precision.HIGHEST)


def fourier_tiling(axis: Axis) -> Tiling:
    return Tiling.cheapest(axis, max(12, axis.folded_taps))


def fourier_conv(images: Array, kernel: Array, rows: Axis, columns: Axis) -> Array:
    """The frequency axes come first, so each transform is a small matrix times a wide one."""
    down, across = fourier_tiling(rows), fourier_tiling(columns)
    tiles = cut_into_tiles(images, rows, columns, down, across)
    tiles = transform(down.matrices.tile, across.matrices.tile, tiles)
    blocks = materialized(folded_kernel(kernel, rows, columns))
    weights = transform(down.matrices.kernel, across.matrices.kernel, blocks)
    out = transform(down.matrices.output, across.matrices.output, products(tiles, weights))
    return joined_tiles(out, images.shape[0], rows, columns, down, across)


def products(left: Array, right: Array) -> Array:
    """The matrix product at every pair of points."""
    # One batch axis: with a third, from `vmap`, XLA (jax 0.10) aborts on the gradient.
    first, second = (lax.collapse(x, 0, 2) for x in (left, right))
    out = _dot(first, second, (((2,), (1,)), ((0,), (0,))))
    return out.reshape(*left.shape[:2], *out.shape[1:])


def _multiply(by_row: np.ndarray, by_column: np.ndarray, x: Array) -> Array:
    """Multiplies the first axis by one matrix and the second by the other."""
    if x.shape[0] * x.shape[1] <= 64:  # then one pass costs less than two
        both = jnp.asarray(np.einsum("ur,vc->uvrc", by_row, by_column), x.dtype)
        return _dot(both, x, (((2, 3), (0, 1)), ((), ())))
    x = _dot(jnp.asarray(by_row, x.dtype), x, (((1,), (0,)), ((), ())))
    each = jnp.asarray(np.broadcast_to(by_column, (len(by_row), *by_column.shape)), x.dtype)
    return _dot(each, x, (((2,), (1,)), ((0,), (0,))))


def transform(by_row: np.ndarray, by_column: np.ndarray, x: Array) -> Array:
    # Autodiff would put the wide array on the left, and transpose it before and after.
    back = partial(_multiply, by_row.T, by_column.T)
    return with_transpose(partial(_multiply, by_row, by_column), back)(x)
