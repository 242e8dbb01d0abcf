"""A limit on how far XLA's CPU back end fuses elementwise work."""

import jax
import numpy as np
from jaxtyping import Array


@jax.jit
def materialized(x: Array) -> Array:
    """`x` itself. On a CPU it is written to memory once, in its own shape, and so is its gradient.

    Left alone, XLA recomputes a cheap array inside each of its users, in that user's order and
    often without vector instructions. It drops `lax.optimization_barrier` before it fuses, but it
    never fuses through a scatter, and one that multiplies two elements by 1 in place costs nothing.
    """
    is_split = any(jax.typeof(x).sharding.spec)  # by an explicit mesh, which refuses the scatter
    if is_split or x.shape[-1] < 2 or 0 in x.shape:
        return x
    two = (0,) * (x.ndim - 1) + (np.arange(2),)
    return jax.lax.platform_dependent(
        x, cpu=lambda x: x.at[two].multiply(1, unique_indices=True), default=lambda x: x
    )
