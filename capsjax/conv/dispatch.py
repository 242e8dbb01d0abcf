"""`conv2d`: checks its arguments and chooses a path from the shapes and the platform."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from capsjax.conv.fourier import fourier_conv
from capsjax.conv.patches import patches_conv
from capsjax.errors import CapsjaxError, unknown

_PATHS = {"fourier": fourier_conv, "patches": patches_conv}
METHODS = ("auto", "lax", *_PATHS)


@partial(jax.jit, static_argnames=("stride", "padding", "groups", "method"))
def conv2d(
    images: Float[Array, "batch height width in_channels"],
    kernel: Float[Array, "kernel_height kernel_width group_channels out_channels"],
    *,
    stride: int = 1,
    padding: int = 0,
    groups: int = 1,
    method: str = "auto",
) -> Float[Array, "batch new_height new_width out_channels"]:
    """Cross-correlates `images`, with `padding` zeros on every side, with `kernel`."""
    if method not in METHODS:
        raise unknown("convolution method", method, METHODS)
    if min(images.shape[i + 1] + 2 * padding - kernel.shape[i] for i in range(2)) < 0:
        raise CapsjaxError(f"Images {images.shape} are smaller than the kernel {kernel.shape}.")
    dtype = jnp.result_type(images, kernel, float)
    images, kernel = images.astype(dtype), kernel.astype(dtype)

    def stock(images: Array, kernel: Array) -> Array:
        return lax.conv_general_dilated(
            images,
            kernel,
            (stride, stride),
            [(padding, padding)] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=groups,
        )

    chosen = method
    if method == "auto":
        large = min(kernel.shape[:2]) >= 5
        chosen = "patches" if kernel.shape[2] <= 4 else "fourier" if large else "lax"
    if chosen == "lax" or groups > 1:
        return stock(images, kernel)

    def fast(images: Array, kernel: Array) -> Array:
        wide = jnp.promote_types(dtype, jnp.float32)
        images = jnp.pad(images, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
        return _PATHS[chosen](images.astype(wide), kernel.astype(wide), stride).astype(dtype)

    if method != "auto":
        return fast(images, kernel)
    return lax.platform_dependent(images, kernel, cpu=fast, default=stock)
