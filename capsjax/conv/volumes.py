"""Convolution along three axes. On a CPU both forms are several times as fast as XLA's own."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from capsjax.conv.dispatch import FEW_CHANNELS, conv2d
from capsjax.conv.geometry import Axis
from capsjax.conv.winograd import winograd_tiling, winograd_volume_conv
from capsjax.fusion import is_split

_LEAST_TILES = 16  # fewer do not pay for transforming the kernel along a third axis


@partial(jax.jit, static_argnames=("stride", "padding", "method"))
def conv3d(
    volumes: Float[Array, "batch depth height width in_channels"],
    kernel: Float[Array, "kernel_depth kernel_height kernel_width in_channels out_channels"],
    *,
    stride: int = 1,
    padding: int = 0,
    method: str = "auto",
) -> Float[Array, "batch new_depth new_height new_width out_channels"]:
    """`conv2d` for volumes, whose type the kernel must have."""
    axes = [Axis(volumes.shape[i + 1], kernel.shape[i], stride, padding) for i in range(3)]

    def by_slices(volumes: Array, kernel: Array) -> Array:
        """A 2-D convolution of the slices under the kernel, as channels."""
        padded = jnp.pad(volumes, [(0, 0), (padding, padding), (0, 0), (0, 0), (0, 0)])
        slices = jnp.concatenate([padded[:, axes[0].under(x)] for x in range(len(kernel))], -1)
        flat = lax.collapse(slices, 0, 2), lax.collapse(jnp.moveaxis(kernel, 0, 2), 2, 4)
        out = conv2d(*flat, stride=stride, padding=padding, method=method)
        return out.reshape(*slices.shape[:2], *out.shape[1:])

    def in_tiles(volumes: Array, kernel: Array) -> Array:
        wide = jnp.promote_types(volumes.dtype, "float32")
        out = winograd_volume_conv(volumes.astype(wide), kernel.astype(wide), axes)
        return out.astype(volumes.dtype)

    if method == "auto" and _suits_tiles(volumes, kernel, axes):
        return lax.platform_dependent(volumes, kernel, cpu=in_tiles, default=by_slices)
    return by_slices(volumes, kernel)


def _suits_tiles(volumes: Array, kernel: Array, axes: list[Axis]) -> bool:
    batch, channels = volumes.shape[0], volumes.shape[-1]
    is_small = all(x.taps == 3 and x.stride == 1 and x.outputs > 0 for x in axes)
    is_fixed = isinstance(batch, int)  # an export's batch is symbolic
    if not (is_fixed and is_small) or is_split(volumes, kernel) or channels < FEW_CHANNELS:
        return False
    return batch * math.prod(winograd_tiling(x).count for x in axes) >= _LEAST_TILES
