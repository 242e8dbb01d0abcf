"""Where a kernel lies on an image, and the views of the image that the CPU paths share."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array


class Axis(NamedTuple):
    """A convolution along the rows or along the columns."""

    size: int
    taps: int
    stride: int
    padding: int

    @property
    def outputs(self) -> int:
        return (self.size + 2 * self.padding - self.taps) // self.stride + 1

    @property
    def folded_taps(self) -> int:
        """The kernel's length once `stride` neighbours count as one pixel."""
        return -(-self.taps // self.stride)


def folded(images: Array, rows: Axis, columns: Axis, sizes: tuple[int, int]) -> Array:
    """Pads or crops to `sizes` strides, as [batch, row, row phase, column, column phase, channel].

    Each phase sees a convolution of stride 1, whose gradient needs no dilation.
    """
    edges = [
        (axis.padding, size * axis.stride - axis.size - axis.padding, 0)
        for axis, size in zip((rows, columns), sizes, strict=True)
    ]
    padded = lax.pad(images, jnp.zeros((), images.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    shape = (sizes[0], rows.stride, sizes[1], columns.stride)
    return padded.reshape(images.shape[0], *shape, images.shape[-1])


def under_taps(images: Array, rows: Axis, columns: Axis) -> list[Array]:
    """For each of the kernel's taps, row by row, the pixel that it meets at every output."""
    sizes = (rows.outputs + rows.folded_taps - 1, columns.outputs + columns.folded_taps - 1)
    phases = folded(images, rows, columns, sizes)
    return [
        phases[:, top : top + rows.outputs, row, left : left + columns.outputs, column]
        for top, row in (divmod(tap, rows.stride) for tap in range(rows.taps))
        for left, column in (divmod(tap, columns.stride) for tap in range(columns.taps))
    ]
