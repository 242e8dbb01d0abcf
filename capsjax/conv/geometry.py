"""Where a kernel and its tiles lie on an image."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from capsjax.conv.toom_cook import Transforms, product_count, transforms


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

    @property
    def folded_size(self) -> int:
        """How many such pixels the kernel meets."""
        return self.outputs + self.folded_taps - 1

    def under(self, tap: int) -> slice:
        """The pixels of the padded image that this tap meets."""
        return slice(tap, tap + (self.outputs - 1) * self.stride + 1, self.stride)


@dataclass(frozen=True)
class Tiling:
    """`count` tiles along an axis, each of which gives `step` outputs of a kernel with `taps`."""

    count: int
    step: int
    taps: int

    @classmethod
    def cheapest(cls, axis: Axis, longest: int) -> "Tiling":
        """The tiles with the fewest products, among those of at most `longest` outputs."""
        steps = range(1, longest + 1)
        choices = [cls(-(-axis.outputs // step), step, axis.folded_taps) for step in steps]
        return min(choices, key=lambda tiles: tiles.count * tiles.products)

    @property
    def products(self) -> int:
        return product_count(self.step, self.taps)

    @property
    def length(self) -> int:
        """The pixels of one tile."""
        return self.step + self.taps - 1

    @property
    def extent(self) -> int:
        """The pixels that the tiles cover."""
        return self.count * self.step + self.taps - 1

    @property
    def matrices(self) -> Transforms:
        return transforms(self.step, self.taps)


def stock_conv(images: Array, kernel: Array, rows: Axis, columns: Axis, groups: int = 1) -> Array:
    """XLA's own convolution."""
    return lax.conv_general_dilated(
        images,
        kernel,
        window_strides=(rows.stride, columns.stride),
        padding=[(axis.padding, axis.padding) for axis in (rows, columns)],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
    )


def folded(images: Array, rows: Axis, columns: Axis, sizes: tuple[int, int]) -> Array:
    """Pads or crops to `sizes` blocks of stride x stride pixels, each moved into the channels.

    On those, the convolution has stride 1, so its gradient needs no dilation.
    """
    edges = [
        (axis.padding, size * axis.stride - axis.size - axis.padding, 0)
        for axis, size in zip((rows, columns), sizes, strict=True)
    ]
    padded = lax.pad(images, jnp.zeros((), images.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    batch, channels = images.shape[0], images.shape[-1]
    blocks = padded.reshape(batch, sizes[0], rows.stride, sizes[1], columns.stride * channels)
    return lax.collapse(blocks.swapaxes(2, 3), 3)


def folded_kernel(kernel: Array, rows: Axis, columns: Axis) -> Array:
    """The kernel for `folded` images, as [row, column, input channel, output channel]."""
    edges = [(0, -axis.taps % axis.stride) for axis in (rows, columns)]
    shape = (rows.folded_taps, rows.stride, columns.folded_taps, columns.stride, *kernel.shape[2:])
    blocks = jnp.pad(kernel, [*edges, (0, 0), (0, 0)]).reshape(shape)
    return lax.collapse(blocks.swapaxes(1, 2), 2, 5)


def placed(x: Array, corner: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    """Zeros of that shape, with `x` starting at the corner. What lies outside is cut off."""
    edges = zip(corner, x.shape, shape, strict=True)
    return lax.pad(x, jnp.zeros((), x.dtype), [(at, to - at - size, 0) for at, size, to in edges])
