"""The convolution layer."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from capsjax.conv import conv2d
from capsjax.conv.volumes import conv3d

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
        self, images: Float[Array, "batch *space in_channels"]
    ) -> Float[Array, "batch *new_space out_channels"]:
        dtype = self.dtype or jnp.result_type(images, self.kernel[...])
        out = self._convolve(images.astype(dtype), self.kernel[...].astype(dtype))
        return out if self.bias is None else out + self.bias[...].astype(dtype)

    def _convolve(self, images: Array, kernel: Array) -> Array:
        padding = self.padding
        if isinstance(padding, tuple):  # `conv2d` pads both axes alike
            images = jnp.pad(images, [(0, 0), *[(side, side) for side in padding], (0, 0)])
            padding = 0
        options = {"stride": self.stride, "padding": padding, "groups": self.groups}
        return conv2d(images, kernel, **options, method=self.method)


class VolumeConv(Conv):
    """The same along three axes. The kernel's depth is stored among its input channels."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, **options: Any
    ) -> None:
        super().__init__(kernel_size * in_channels, out_channels, kernel_size, **options)

    def _convolve(self, images: Array, kernel: Array) -> Array:
        side, _, _, out_channels = kernel.shape
        kernel = jnp.moveaxis(kernel.reshape(side, side, side, -1, out_channels), 2, 0)
        return conv3d(images, kernel, stride=self.stride, padding=self.padding, method=self.method)
