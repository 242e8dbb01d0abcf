"""Convolution as one matrix product per frequency."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array


def _matrices(size: tuple[int, int], taps: tuple[int, int]) -> list[np.ndarray]:
    """The real transforms of a tile, a kernel and an output, each [product, row, column]."""
    rows, columns = np.indices(size)
    found = []
    for u, v in np.ndindex(size):
        mirror = (-u % size[0], -v % size[1])
        angle = 2 * np.pi * (u * rows / size[0] + v * columns / size[1])
        cos, sin = np.cos(angle), np.sin(angle)
        if mirror == (u, v):
            found.append((cos, cos, cos))
        elif mirror > (u, v):  # three real products for a conjugate pair
            found.append((cos, cos, 2 * (cos + sin)))
            found.append((sin, sin, 2 * (cos - sin)))
            found.append((sin - cos, cos + sin, 2 * sin))
    tile, kernel, out = map(np.stack, zip(*found, strict=True))
    out = out[:, : size[0] - taps[0] + 1, : size[1] - taps[1] + 1] / rows.size
    return [tile, kernel[:, : taps[0], : taps[1]], out]


def _fold(x: Array, size: list[int], stride: int) -> Array:
    """Moves each stride x stride block of the two leading axes into the channels (axis 3)."""
    x = x[: size[0] * stride, : size[1] * stride]
    x = jnp.pad(x, [(0, size[i] * stride - x.shape[i]) for i in range(2)] + [(0, 0)] * 2)
    return x.reshape(size[0], stride, size[1], stride, *x.shape[2:])


def fourier_conv(images: Array, kernel: Array, stride: int) -> Array:
    """An unpadded convolution."""
    out = [(images.shape[i + 1] - kernel.shape[i]) // stride + 1 for i in range(2)]
    taps = [-(-kernel.shape[i] // stride) for i in range(2)]
    tiles = [-(-n // 12) for n in out]
    step = [-(-n // count) for n, count in zip(out, tiles, strict=True)]
    size = [step[i] + taps[i] - 1 for i in range(2)]
    to_tile, to_kernel, to_out = (
        jnp.asarray(m, images.dtype) for m in _matrices(tuple(size), tuple(taps))
    )
    whole = [tiles[i] * step[i] + taps[i] - 1 for i in range(2)]
    x = _fold(images.transpose(1, 2, 0, 3), whole, stride)
    x = jnp.stack([x[i * step[0] :][: size[0]] for i in range(tiles[0])])
    x = jnp.stack([x[:, :, :, i * step[1] :][:, :, :, : size[1]] for i in range(tiles[1])])
    x = x.transpose(2, 4, 6, 1, 0, 3, 5, 7)
    spectra = jnp.tensordot(to_tile, x, 2)
    weights = jnp.tensordot(to_kernel, _fold(kernel, taps, stride).swapaxes(1, 2), 2)
    y = jnp.einsum("fbyxpqc,fpqco->fbyxo", spectra, weights)
    y = jnp.tensordot(to_out.transpose(1, 2, 0), y, 1).transpose(2, 3, 0, 4, 1, 5)
    y = y.reshape(y.shape[0], tiles[0] * step[0], tiles[1] * step[1], y.shape[-1])
    return y[:, : out[0], : out[1]]
