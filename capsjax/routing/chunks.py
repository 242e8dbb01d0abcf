"""Runs a routing on a few examples at a time, so that its votes never exist for a whole batch."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax

Result = TypeVar("Result")

# How many numbers a chunk's largest array may hold. On a CPU it should stay in the cache. An
# accelerator needs large arrays to be busy, and only its memory sets a limit.
_CPU_BUDGET = 2**19
_ACCELERATOR_BUDGET = 2**27


def in_chunks(
    route: Callable[..., Result], arrays: tuple[Any, ...], leading: tuple[int, ...], size: int
) -> Result:
    """`route(*arrays)` over chunks of the batch, each computed again in the backward pass.

    Args:
        route: Takes and returns arrays with one batch axis, and keeps the examples apart.
        arrays: Its arguments, which all start with the axes `leading`. So does the result.
        leading: The batch axes, or none. A symbolic batch is not split.
        size: How many numbers the largest array within `route` holds for one example.
    """
    batch = math.prod(leading)
    flat = jax.tree.map(lambda x: x.reshape(batch, *x.shape[len(leading) :]), arrays)
    budget = _CPU_BUDGET if jax.default_backend() == "cpu" else _ACCELERATOR_BUDGET
    if jax.export.is_symbolic_dim(batch * size) or batch * size <= budget or batch == 1:
        out = route(*flat)
    else:
        chunk = max(c for c in range(1, max(1, budget // size) + 1) if batch % c == 0)
        # A chunk takes every k-th example, so it draws on all shards of a sharded batch.
        chunks = jax.tree.map(lambda x: x.reshape(chunk, -1, *x.shape[1:]).swapaxes(0, 1), flat)
        out = jax.lax.map(jax.checkpoint(lambda x: route(*x), prevent_cse=False), chunks)
        out = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(batch, *x.shape[2:]), out)
    return jax.tree.map(lambda x: x.reshape((*leading, *x.shape[1:])), out)
