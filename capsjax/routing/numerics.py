"""Arithmetic that keeps its precision in bfloat16 and a finite gradient at zero.

The poses' type decides the type of a routing's products. All else is in float32 or better.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

# Below this a divisor counts as zero. Its inverse square, which gradients hold, fits float32.
_NEGLIGIBLE = 1e-15


def wide_type(dtype: DTypeLike) -> jnp.dtype:
    """The type for sums, norms and softmaxes: float32, or float64 for float64."""
    return jnp.promote_types(dtype, jnp.float32)


def widen(x: Array) -> Array:
    """`x` in float32 or better."""
    x = jnp.asarray(x)
    return x.astype(wide_type(x.dtype))


def product(subscripts: str, left: Array, right: Array, dtype: DTypeLike) -> Array:
    """An einsum that multiplies in `dtype` and accumulates in float32 or better."""
    left, right = jnp.asarray(left, dtype), jnp.asarray(right, dtype)
    return jnp.einsum(subscripts, left, right, preferred_element_type=wide_type(dtype))


def length(vectors: Float[Array, "*batch dim"]) -> Float[Array, "*batch"]:
    """The Euclidean norm of the last axis, with gradient 0 at the zero vector."""
    squared = jnp.sum(jnp.square(widen(vectors)), axis=-1)
    # The inner `where` keeps the root's infinite slope at 0 out of the backward pass.
    zero = squared < _NEGLIGIBLE**2
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, squared)))


def divide(total: Array, weight: Array) -> Array:
    """A weighted mean from its two sums. It is 0 where there is no weight."""
    zero = weight < _NEGLIGIBLE
    return jnp.where(zero, 0, total / jnp.where(zero, 1, weight))


def activations_or_ones(poses: Array, activations: Array | None) -> Float[Array, "*batch inputs"]:
    """The input activations. Capsules that come without any are all fully active."""
    dtype = wide_type(poses.dtype)
    if activations is None:
        return jnp.ones(poses.shape[:-1], dtype)
    return jnp.asarray(activations, dtype)


def uniform(key: Array, shape: tuple[int, ...], bound: float) -> Array:
    """Initial float32 weights, uniform on ±bound."""
    return jax.random.uniform(key, shape, jnp.float32, -bound, bound)


def summed_votes(
    poses: Float[Array, "*batch inputs in_dim"],
    weights: Float[Array, "inputs in_dim outputs out_dim"],
) -> Float[Array, "*batch outputs out_dim"]:
    """U_j = Σ_i W_ij u_i, as one matrix product that never forms the votes."""
    inputs, in_dim, outputs, out_dim = weights.shape
    batch = poses.shape[:-2]
    flat_poses = poses.reshape(*batch, inputs * in_dim)
    flat_weights = weights.reshape(inputs * in_dim, outputs * out_dim)
    total = product("...k,kl->...l", flat_poses, flat_weights, poses.dtype)
    return total.reshape(*batch, outputs, out_dim)
