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


def layer_norm(vectors: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
    """Mean 0 and variance 1 on the last axis, unless that has only one element."""
    if vectors.shape[-1] == 1:
        return vectors
    centred = vectors - vectors.mean(axis=-1, keepdims=True)
    # With `keepdims`, jaxlib 0.12.1 fuses the root's derivative wrongly on a CPU.
    return centred * jax.lax.rsqrt(jnp.mean(centred**2, axis=-1) + 1e-5)[..., None]


def digamma(x: Array) -> Array:
    """ψ(x) for x ≥ 1, to 10⁻¹³. JAX's own has a derivative that is slow to compile and to run.

    Eight steps of ψ(x) = ψ(x + 1) − 1/x reach the range of the asymptotic series.
    """
    steps = sum(1 / (x + k) for k in range(8))
    x = x + 8
    z = 1 / x**2
    series = z * (1 / 12 - z * (1 / 120 - z * (1 / 252 - z * (1 / 240 - z / 132))))
    return jnp.log(x) - 0.5 / x - series - steps
