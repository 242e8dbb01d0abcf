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

from capsjax.conv.depthwise import depthwise_conv
from capsjax.conv.dft import dft_conv
from capsjax.conv.fourier import fourier_conv, fourier_tiling
from capsjax.conv.gathered import gathered_conv
from capsjax.conv.geometry import Axis, stock_conv
from capsjax.conv.patches import patches_conv
from capsjax.conv.winograd import winograd_conv, winograd_tiling
from capsjax.errors import CapsjaxError, unknown
from capsjax.fusion import is_split

_PATHS = {
    "fourier": fourier_conv,
    "winograd": winograd_conv,
    "patches": patches_conv,
    "dft": dft_conv,
    "gathered": gathered_conv,
}
METHODS = ("auto", "lax", *_PATHS)

FEW_CHANNELS = 8  # below this, the products are too thin to pay for any transform
_FEW_FOR_FOUR_TAPS = 64  # such a kernel has few multiplications to save, and small patches
_KERNEL_TRANSFORM_TILES = 24  # transforming the kernel takes about as long as so many tiles
# On an H100, the DFT gains from about this many taps, input channels and outputs in the batch.
_DFT_TAPS, _DFT_CHANNELS, _DFT_OUTPUTS = 64, 16, 2048
_DFT_LONGEST = 12  # taps along an axis: the transform's matrix grows with their fourth power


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
            "auto" chooses among them from the shapes on a CPU. On an NVIDIA GPU it chooses among
            "lax", "dft" (for large kernels) and "gathered". The last two multiply in the images'
            type, and so on tensor cores. Everywhere else "auto" is "lax".
    """
    check_method(method)
    _check(images.shape, kernel.shape, stride, padding, groups)
    return _conv2d(images, kernel, stride, padding, groups, method)


def check_method(method: str) -> None:
    if method not in METHODS:
        raise unknown("convolution method", method, METHODS)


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
    own = partial(_own_conv, rows=rows, columns=columns, groups=groups)
    if method != "auto":
        return own(method, *operands)

    chosen = {"cpu": _choice(images.shape[0], kernel.shape[2], rows, columns)}
    # A symbolic batch is an export's, which takes no gradient and may get one image.
    is_fixed = isinstance(images.shape[0], int) and groups == 1
    if name := is_fixed and _cuda_choice(images.shape[0], kernel.shape, rows, columns):
        chosen["cuda"] = name
    forms = {name: partial(own, name) for name in chosen.values()}  # each is traced once
    branches = {platform: forms[name] for platform, name in chosen.items()}
    return lax.platform_dependent(*operands, default=stock, **branches)


def _own_conv(
    method: str, images: Array, kernel: Array, *, rows: Axis, columns: Axis, groups: int
) -> Array:
    is_depthwise = groups > 1 and kernel.shape[2] == 1 and method == "patches"
    path = partial(depthwise_conv if is_depthwise else _PATHS[method], rows=rows, columns=columns)
    if groups > 1 and not is_depthwise:
        path = partial(_grouped, path, groups)
    if is_split(images, kernel):  # the compiler then follows the split axes through the reshapes
        stock = partial(stock_conv, rows=rows, columns=columns, groups=groups)
        sharding = jax.eval_shape(stock, images, kernel).sharding
        path = cast(Callable[..., Array], jax.sharding.auto_axes(path, out_sharding=sharding))
    overflows = method == "dft" and images.dtype == "float16"  # in its sum over a whole tile
    widens = is_depthwise or overflows or method in ("fourier", "winograd")
    wide = jnp.promote_types(images.dtype, "float32") if widens else images.dtype
    return path(images.astype(wide), kernel.astype(wide)).astype(images.dtype)


def _choice(batch: int, channels: int, rows: Axis, columns: Axis) -> str:
    """Transforms must save a third of the multiplications. A symbolic batch counts as large."""
    batch = batch if isinstance(batch, int) else 128
    is_small = max(rows.folded_taps, columns.folded_taps) <= 3
    name, tiling = ("winograd", winograd_tiling) if is_small else ("fourier", fourier_tiling)
    down, across = tiling(rows), tiling(columns)
    tiles = batch * down.count * across.count + _KERNEL_TRANSFORM_TILES
    transformed = tiles * down.products * across.products * rows.stride * columns.stride
    direct = batch * math.prod(axis.outputs * axis.taps for axis in (rows, columns))
    least = FEW_CHANNELS if rows.taps * columns.taps > 4 else _FEW_FOR_FOUR_TAPS
    return name if channels >= least and 1.5 * transformed < direct else "patches"


def _cuda_choice(batch: int, kernel: tuple[int, ...], rows: Axis, columns: Axis) -> str | None:
    """The form for an NVIDIA GPU, or `None` for cuDNN's."""
    channels, out_channels = kernel[2:]
    outputs, taps = rows.outputs * columns.outputs, rows.taps * columns.taps
    is_large = taps >= _DFT_TAPS and channels >= _DFT_CHANNELS and batch * outputs >= _DFT_OUTPUTS
    fits = max(rows.folded_taps, columns.folded_taps) <= _DFT_LONGEST
    if is_large and fits and _choice(batch, channels, rows, columns) == "fourier":
        return "dft"
    # cuDNN is slow on an image's few channels. The patches may take twice the output's memory.
    is_thin = channels < FEW_CHANNELS and taps * channels <= 2 * out_channels
    # For the gradient of a strided kernel that is as large as its output, XLA writes out the zeros
    # that the stride puts between pixels. That can take forty times the multiplications.
    is_small_map = rows.stride > 1 and outputs <= taps
    return "gathered" if is_thin or is_small_map else None


def _grouped(
    path: Callable[[Array, Array], Array], groups: int, images: Array, kernel: Array
) -> Array:
    split = [x.reshape(*x.shape[:3], groups, x.shape[3] // groups) for x in (images, kernel)]
    out = jax.vmap(path, in_axes=3, out_axes=3)(*split)
    return out.reshape(*out.shape[:3], kernel.shape[3])
