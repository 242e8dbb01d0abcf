"""Runs a routing on a few examples at a time, so that a CPU keeps its arrays in the cache."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.export

from capsjax.routing.fast.platforms import by_platform

Result = TypeVar("Result")

_BUDGET = 2**19  # about how many numbers a chunk's largest array should hold


def in_chunks(
    route: Callable[..., Result], arrays: tuple[Any, ...], leading: tuple[int, ...], size: int
) -> Result:
    """`route(*arrays)` over chunks of the batch. The backward pass keeps only matrix products.

    Args:
        route: Takes and returns arrays with one batch axis, and keeps the examples apart.
        arrays: Its arguments, which all start with the axes `leading`. So does the result.
        leading: The batch axes, or none. A symbolic batch is not split.
        size: How many numbers the largest array within `route` holds for one example.
    """
    batch = math.prod(leading)
    flat = jax.tree.map(lambda x: x.reshape(batch, *x.shape[len(leading) :]), arrays)

    def in_chunks_of(chunk: int | None) -> Result:
        if chunk is None:
            return route(*flat)
        policy = jax.checkpoint_policies.dots_saveable
        recomputed = jax.checkpoint(lambda x: route(*x), prevent_cse=False, policy=policy)
        # A chunk takes every k-th example, so it draws on all shards of a sharded batch.
        chunks = jax.tree.map(lambda x: x.reshape(chunk, -1, *x.shape[1:]).swapaxes(0, 1), flat)
        out = jax.lax.map(recomputed, chunks)
        return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(batch, *x.shape[2:]), out)

    out = by_platform(in_chunks_of, cpu=_chunk_size(batch, size), default=None)
    return jax.tree.map(lambda x: x.reshape((*leading, *x.shape[1:])), out)


def _chunk_size(batch: int, size: int) -> int | None:
    """The least divisor of the batch that fills half of the budget, or None for the whole batch."""
    if jax.export.is_symbolic_dim(batch * size) or batch * size <= _BUDGET:
        return None
    step = math.gcd(batch, jax.device_count())
    fitting = (n for n in range(step, batch, step) if batch % n == 0 and 2 * n * size >= _BUDGET)
    return next(fitting, None)
