"""Leaving inputs out of a routing, as for padding."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from capsjax.errors import CapsjaxError
from capsjax.routing.contract import with_leading_axes
from capsjax.routing.numerics import wide_type
from capsjax.routing.windows import Window

Mask = Bool[Array, "*batch inputs"] | None


def check_mask(poses: Array, mask: Mask) -> Mask:
    """The mask with all of the poses' leading axes, among which it may be shared."""
    if mask is None:
        return None
    mask = jnp.asarray(mask)
    if mask.dtype != bool:
        raise CapsjaxError(f"mask must be boolean, True for the inputs to keep, not {mask.dtype}.")
    return with_leading_axes("mask", mask, poses.shape[:-2], inputs=poses.shape[-2])


def kept(x: Array, mask: Mask) -> Array:
    """`x` [..., inputs, ...] with zeros for the masked inputs. A product would keep a NaN."""
    if mask is None:
        return x
    return jnp.where(jnp.expand_dims(mask, tuple(range(mask.ndim, x.ndim))), x, 0)


def count_kept(poses: Array, mask: Mask) -> Float[Array, "*batch 1"]:
    """How many inputs each example has, or 1 for none."""
    dtype = wide_type(poses.dtype)
    if mask is None:
        return jnp.full(1, poses.shape[-2], dtype)
    return jnp.maximum(mask.sum(axis=-1, dtype=dtype, keepdims=True), 1)


def gather_mask(window: Window, mask: Mask) -> Mask:
    """Each window's mask. The padding is kept, as it is without a mask."""
    return None if mask is None else ~window.gather(~mask)
