"""Control over which elementwise work XLA's CPU back end fuses into one loop."""

import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

import jax
import jax.export
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array


def is_split(*arrays: Array) -> bool:
    """Whether an explicit mesh splits any of them. It then refuses most reshapes and scatters."""
    return any(any(jax.typeof(x).sharding.spec) for x in arrays)


@jax.jit
def materialized(x: Array) -> Array:
    """`x` itself. On a CPU it is written to memory once, in its own shape, and so is its gradient.

    Left alone, XLA recomputes a cheap array inside each of its users, in that user's order and
    often without vector instructions. It drops `lax.optimization_barrier` before it fuses, but it
    never fuses through a scatter, and one that multiplies two elements by 1 in place costs nothing.
    """
    is_free = jax.export.is_symbolic_dim(x.shape[-1])  # so it may be 1
    if is_split(x) or is_free or x.shape[-1] < 2 or 0 in x.shape:
        return x
    two = (0,) * (x.ndim - 1) + (np.arange(2),)
    return jax.lax.platform_dependent(
        x, cpu=lambda x: x.at[two].multiply(1, unique_indices=True), default=lambda x: x
    )


def stored(function: Callable[..., Array]) -> Callable[..., Any]:
    """Has XLA compile `function` on its own, and keep the result.

    Otherwise XLA copies its arithmetic into every term that reads the result, which is several
    times slower. On a CPU, an optimisation barrier does not prevent that.
    """
    jitted = jax.jit(function)
    return lambda *arrays: set_xla_metadata(jitted(*arrays), inlineable="false")


def added(terms: Iterable[Array]) -> Array:
    """Their sum, which becomes one loop with no temporary, where a reduction stores its terms."""
    return reduce(operator.add, terms)


@partial(jax.jit, static_argnames="axis")
def short_dot(left: Array, right: Array, axis: int) -> Array:
    """Σ left·right over a short axis, which keeps size 1."""
    return added(
        lax.index_in_dim(left, k, axis) * lax.index_in_dim(right, k, axis)
        for k in range(left.shape[axis])
    )
