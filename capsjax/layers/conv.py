"""The convolution layer."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from capsjax.conv import conv2d
from capsjax.routing.windows import Window

_HE_UNIFORM = nnx.initializers.he_uniform()


class Conv(nnx.Module):
    """A 2-D cross-correlation with symmetric zero padding."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        *,
        stride: int = 1,
        padding: int | tuple[int, int] = 0,
        groups: int = 1,
        use_bias: bool = True,
        kernel_init: nnx.Initializer = _HE_UNIFORM,
        method: str = "auto",
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        sides = kernel_size if isinstance(kernel_size, tuple) else (kernel_size, kernel_size)
        shape = (*sides, in_channels // groups, out_channels)
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(out_channels, jnp.float32)) if use_bias else None
        self.stride, self.padding, self.groups = stride, padding, groups
        self.method, self.dtype = method, dtype

    def __call__(
        self, images: Float[Array, "batch height width in_channels"]
    ) -> Float[Array, "batch new_height new_width out_channels"]:
        dtype = self.dtype or jnp.result_type(images, self.kernel[...])
        padding = self.padding
        if isinstance(padding, tuple):  # `conv2d` pads both axes alike
            images = jnp.pad(images, [(0, 0), *[(side, side) for side in padding], (0, 0)])
            padding = 0
        out = conv2d(
            images.astype(dtype),
            self.kernel[...].astype(dtype),
            stride=self.stride,
            padding=padding,
            groups=self.groups,
            method=self.method,
        )
        return out if self.bias is None else out + self.bias[...].astype(dtype)


class VolumeConv(Conv):
    """The same along three axes: a 2-D convolution of the slices under the kernel, as channels.

    On a CPU that is several times as fast as XLA's own 3-D form.
    """

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, **options: Any
    ) -> None:
        super().__init__(kernel_size * in_channels, out_channels, kernel_size, **options)

    def __call__(
        self, images: Float[Array, "batch depth height width in_channels"]
    ) -> Float[Array, "batch new_depth new_height new_width out_channels"]:
        slices = Window((self.kernel.shape[0],), self.stride, self.padding).cells(images)
        stacked = jnp.concatenate(slices, axis=-1)
        out = super().__call__(jax.lax.collapse(stacked, 0, 2))
        return out.reshape(*stacked.shape[:2], *out.shape[1:])
