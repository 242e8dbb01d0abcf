"""`conv2d`: checks its arguments, and chooses a path from the shapes and the platform."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from capsjax.conv.fourier import fourier_conv, fourier_tiling
from capsjax.conv.geometry import Axis, stock_conv
from capsjax.conv.patches import depthwise_conv, patches_conv
from capsjax.conv.unstrided import banded_conv, folded_conv
from capsjax.conv.winograd import winograd_conv, winograd_tiling
from capsjax.errors import CapsjaxError, unknown

_PATHS = {
    "fourier": fourier_conv,
    "winograd": winograd_conv,
    "patches": patches_conv,
    "folded": folded_conv,
    "banded": banded_conv,
    "spectral": partial(fourier_conv, on_circle=True),
}
METHODS = ("auto", "lax", *_PATHS)

_FEW_CHANNELS = 8  # below this, the products are too thin to pay for any transform
_WIDE_CHANNELS = 256  # the narrowest large kernel that has been timed on a GPU
_KERNEL_TRANSFORM_TILES = 64  # transforming the kernel takes about as long as so many tiles


def conv2d(
    images: Float[Array, "batch height width in_channels"],
    kernel: Float[Array, "kernel_height kernel_width group_channels out_channels"],
    *,
    stride: int = 1,
    padding: int = 0,
    groups: int = 1,
    method: str = "auto",
) -> Float[Array, "batch new_height new_width out_channels"]:
    """Cross-correlates `images` with `kernel`, as `lax.conv_general_dilated` does.

    Args:
        images: The result has their and the kernel's common floating type.
        kernel: Its third axis has the input channels of one group.
        stride: Along both axes.
        padding: Zeros on every side of the images.
        groups: Input and output channels fall into this many groups, which do not mix.
        method: "lax" is XLA's own convolution. "fourier" (for large kernels), "winograd" (for
            small ones) and "patches" are our own forms, which sum in float32 or better.
            "auto" chooses among them from the shapes on a CPU. On an NVIDIA GPU it is "fourier"
            for large, wide float32 kernels, and everywhere else it is "lax".
            "folded", "banded" and "spectral" are for large strided kernels on tensor cores.
            `jax.jvp` fails on "fourier", "winograd" and "spectral".
    """
    if method not in METHODS:
        raise unknown("convolution method", method, METHODS)
    _check(images.shape, kernel.shape, stride, padding, groups)
    return _conv2d(images, kernel, stride, padding, groups, method)


def _check(
    images: tuple[int, ...], kernel: tuple[int, ...], stride: int, padding: int, groups: int
) -> None:
    for name, value, least in ("stride", stride, 1), ("padding", padding, 0), ("groups", groups, 1):
        if not isinstance(value, Integral) or value < least:
            raise CapsjaxError(f"{name} must be one integer of at least {least}, not {value!r}.")
    if len(images) != 4 or len(kernel) != 4 or 0 in kernel:
        raise CapsjaxError(
            "images must have axes [batch, height, width, channels] and the kernel "
            f"[height, width, in_channels, out_channels], not shapes {images} and {kernel}."
        )
    if images[3] != kernel[2] * groups:
        raise CapsjaxError(
            f"The images have {images[3]} channels, but a kernel of shape {kernel} "
            f"with groups={groups} reads {kernel[2] * groups}."
        )
    if kernel[3] % groups:
        raise CapsjaxError(f"groups ({groups}) must divide the {kernel[3]} output channels.")
    if min(images[1] - kernel[0], images[2] - kernel[1]) + 2 * padding < 0:
        raise CapsjaxError(
            f"Images of {images[1]}x{images[2]} with padding {padding} are smaller than the "
            f"{kernel[0]}x{kernel[1]} kernel. Use larger images or more padding."
        )


@partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _conv2d(
    images: Array, kernel: Array, stride: int, padding: int, groups: int, method: str
) -> Array:
    dtype = jnp.result_type(images, kernel, float)
    operands = (images.astype(dtype), kernel.astype(dtype))
    rows, columns = (Axis(images.shape[i + 1], kernel.shape[i], stride, padding) for i in range(2))
    stock = partial(stock_conv, rows=rows, columns=columns, groups=groups)
    if method == "lax":
        return stock(*operands)

    chosen = (
        _choice(images.shape[0], kernel.shape[2], rows, columns) if method == "auto" else method
    )
    path = partial(_PATHS[chosen], rows=rows, columns=columns)
    is_depthwise = groups > 1 and kernel.shape[2] == 1 and chosen == "patches"
    if is_depthwise:
        path = partial(depthwise_conv, rows=rows, columns=columns)
    elif groups > 1:
        path = partial(_grouped, path, groups)

    def own(images: Array, kernel: Array) -> Array:
        widens = is_depthwise or chosen in ("fourier", "winograd")
        wide, run = jnp.promote_types(dtype, "float32") if widens else dtype, path
        # An explicit mesh refuses most reshapes, so the compiler follows the split axes instead.
        if any(any(jax.typeof(x).sharding.spec) for x in (images, kernel)):
            sharding = jax.eval_shape(stock, images, kernel).sharding
            run = cast(Callable[..., Array], jax.sharding.auto_axes(path, out_sharding=sharding))
        return run(images.astype(wide), kernel.astype(wide)).astype(dtype)

    if method != "auto":
        return own(*operands)
    if chosen == "fourier" and _beats_cudnn(*operands):
        return lax.platform_dependent(*operands, cpu=own, cuda=own, default=stock)
    return lax.platform_dependent(*operands, cpu=own, default=stock)


def _choice(batch: int, channels: int, rows: Axis, columns: Axis) -> str:
    """Transforms must save a third of the multiplications. A symbolic batch counts as large."""
    batch = batch if isinstance(batch, int) else 128
    is_small = max(rows.folded_taps, columns.folded_taps) <= 3
    name, tiling = ("winograd", winograd_tiling) if is_small else ("fourier", fourier_tiling)
    down, across = tiling(rows), tiling(columns)
    tiles = batch * down.count * across.count + _KERNEL_TRANSFORM_TILES
    transformed = tiles * down.products * across.products * rows.stride * columns.stride
    direct = batch * math.prod(axis.outputs * axis.taps for axis in (rows, columns))
    return name if channels >= _FEW_CHANNELS and 1.5 * transformed < direct else "patches"


def _beats_cudnn(images: Array, kernel: Array) -> bool:
    """Whether a large kernel is like Hollósi et al.'s, on which the Fourier path is known to win.

    In 16 bits it would give up the tensor cores, and a symbolic batch may be one picture.
    """
    is_wide = kernel.shape[2] >= _WIDE_CHANNELS
    return is_wide and images.dtype == jnp.float32 and isinstance(images.shape[0], int)


def _grouped(
    path: Callable[[Array, Array], Array], groups: int, images: Array, kernel: Array
) -> Array:
    split = [x.reshape(*x.shape[:3], groups, x.shape[3] // groups) for x in (images, kernel)]
    out = jax.vmap(path, in_axes=3, out_axes=3)(*split)
    return out.reshape(*out.shape[:3], kernel.shape[3])
