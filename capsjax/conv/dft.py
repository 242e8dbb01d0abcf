"""The discrete Fourier transform, for large kernels on a GPU's tensor cores.

The tiles are those of the Fourier form, which needs fewer products but full float32. This
transform is orthogonal, so it does not magnify the rounding of TF32 or bfloat16.

At each frequency θ, a tile x has a = Σ x_n cos θn and b = Σ x_n sin θn, and the kernel has c and d.
The correlation of N pixels is y_n = Σ_θ ((ac + bd) cos θn + (bc − ad) sin θn) / N.
One matrix product of (a, b) with (c, d) sums all four terms over the input channels.
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from capsjax.conv.geometry import Axis, Tiling, folded_kernel
from capsjax.conv.tiles import cut_into_tiles, joined_tiles
from capsjax.derivatives import with_transpose

_MOST_OUTPUTS = 12  # along a tile: the transform's cost for each pixel grows with the tile's area


def dft_conv(images: Array, kernel: Array, rows: Axis, columns: Axis) -> Array:
    down, across = _tiling(rows), _tiling(columns)
    waves, shares = _waves(down.length, across.length)

    def spectrum(x: Float[Array, "row column count channels"]) -> Array:
        return _transform(waves[..., : x.shape[0], : x.shape[1]], x)

    tiles = spectrum(cut_into_tiles(images, rows, columns, down, across))
    weights = spectrum(folded_kernel(kernel, rows, columns).mT)
    terms = jnp.einsum("fpti,fqoi->fptqo", tiles, weights)
    (ac, ad), (bc, bd) = (jnp.unstack(x, axis=2) for x in jnp.unstack(terms, axis=1))
    inverse = (shares * waves[..., : down.step, : across.step]).transpose(2, 3, 0, 1)
    out = _transform(inverse, jnp.stack([ac + bd, bc - ad], axis=1))
    return joined_tiles(out, images.shape[0], rows, columns, down, across)


def _tiling(axis: Axis) -> Tiling:
    """The fewest tiles, all of one size."""
    count = -(-axis.outputs // max(_MOST_OUTPUTS, axis.folded_taps))
    return Tiling(count, -(-axis.outputs // count), axis.folded_taps)


def _waves(height: int, width: int) -> tuple[Float[np.ndarray, "θ 2 height width"], np.ndarray]:
    """cos θn and sin θn, for one of each pair of opposite frequencies, and their share of y_n."""
    rows, columns = np.indices((height, width))
    own, opposite = rows * width + columns, -rows % height * width + -columns % width
    kept = own <= opposite
    turns = rows[kept, None, None] * rows / height + columns[kept, None, None] * columns / width
    shares = np.where(own == opposite, 1, 2)[kept] / (height * width)
    waves = np.stack([np.cos(2 * np.pi * turns), np.sin(2 * np.pi * turns)], axis=1)
    return waves, shares[:, None, None, None]


def _transform(matrix: np.ndarray, x: Array) -> Array:
    # Autodiff would put the wide array on the left, which leaves a slow transposition to be done.
    both = (matrix, matrix.transpose(2, 3, 0, 1))
    return with_transpose(*(partial(jnp.tensordot, y.astype(x.dtype), axes=2) for y in both))(x)
