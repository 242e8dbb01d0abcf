"""Sums over votes û_ij = W_ij u_i, taken a few inputs at a time so that the votes stay small.

All the votes of a batch can fill gigabytes, and passing them through memory takes longer than
computing them. `over_inputs` makes an input's votes, uses them while they are in the cache, and
makes them again in the backward pass. Its arrays have the batch as their last axis, so that every
sum and softmax works on whole rows of examples.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.fusion import materialized
from capsjax.routing.fast.platforms import by_platform
from capsjax.routing.numerics import wide_type


def batch_last(x: Array, leading: tuple[int, ...]) -> Array:
    """Merges the `leading` axes, which may be none, into one last axis."""
    return jnp.moveaxis(x.reshape(math.prod(leading), *x.shape[len(leading) :]), 0, -1)


def poses_batch_last(poses: Array, leading: tuple[int, ...]) -> Array:
    """`batch_last`, kept apart from the gathering of windows, whose gradient it would slow."""
    return materialized(batch_last(materialized(poses), leading))


def batch_first(x: Array, leading: tuple[int, ...]) -> Array:
    """Undoes `batch_last`."""
    return jnp.moveaxis(x, -1, 0).reshape((*leading, *x.shape[:-1]))


def spare_examples(batch: int) -> int:
    """How many spare examples a CPU should add to a batch that is the last axis.

    Rows whose length is a large power of two all fall into the same few sets of the cache, and a
    loop that reads many of them takes up to three times as long. One more cache line parts them.
    """
    return 16 if isinstance(batch, int) and batch and batch % 256 == 0 else 0


def with_batch(tree: Any, batch: int, mode: str = "constant") -> Any:
    """Cuts each array's last axis to that length, or pads it as `jnp.pad` does in that mode."""

    def resized(x: Array) -> Array:
        if batch == x.shape[-1]:
            return x
        edges = [(0, 0)] * (x.ndim - 1) + [(0, max(batch - x.shape[-1], 0))]
        return jnp.pad(x, edges, mode)[..., :batch]

    return jax.tree.map(resized, tree)


def transposed(flat: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
    """Of square matrices that are flattened row by row."""
    side = math.isqrt(flat.shape[-1])
    return flat.reshape(*flat.shape[:-1], side, side).swapaxes(-1, -2).reshape(flat.shape)


def transform(
    weights: Float[Array, "in_dim *out"], pose: Float[Array, "in_dim batch"]
) -> Float[Array, "*out batch"]:
    """One input times its weights. For W_i [in_dim, outputs, out_dim], these are its votes."""
    # As plain matrices, in this order, neither pass transposes anything large.
    matrix = jnp.asarray(weights, pose.dtype).reshape(len(weights), -1).T
    out = jnp.matmul(matrix, pose, preferred_element_type=wide_type(pose.dtype))
    return out.reshape(*weights.shape[1:], pose.shape[-1])


def over_inputs(
    step: Callable[..., tuple[Any, Array]], arrays: tuple[Any, ...], size: int
) -> tuple[Any, Float[Array, "inputs ..."]]:
    """Applies `step` to each input. Sums its first results, and stacks its second.

    Args:
        step: Takes one input's slice of each of `arrays`.
        arrays: Each has the inputs as its first axis. The first one's last axis is the batch.
        size: How many numbers one input's votes hold for one example.
    """
    return by_platform(partial(in_groups, step, arrays), **group_sizes(arrays[0], size))


def in_groups(
    step: Callable[..., tuple[Any, Array]], arrays: tuple[Any, ...], group: int
) -> tuple[Any, Float[Array, "inputs ..."]]:
    """`over_inputs`, with this many inputs at once."""
    inputs = arrays[0].shape[0]

    def step_together(*members: Any) -> tuple[Any, Array]:
        terms, rows = jax.vmap(step)(*members)
        return jax.tree.map(lambda x: x.sum(axis=0), terms), rows

    if group == inputs:
        return step_together(*arrays)
    if group > 1:
        arrays = jax.tree.map(lambda x: x.reshape(inputs // group, group, *x.shape[1:]), arrays)
    recomputed = jax.checkpoint(step_together if group > 1 else step, prevent_cse=False)

    def add(total: Any, members: tuple[Any, ...]) -> tuple[Any, Array]:
        terms, rows = recomputed(*members)
        return jax.tree.map(jnp.add, total, terms), rows

    # Zeros like a real result also vary over the same devices, as `shard_map` demands.
    first, _ = recomputed(*jax.tree.map(lambda x: x[0], arrays))
    total, rows = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, first), arrays)
    return total, jax.lax.collapse(rows, 0, 2) if group > 1 else rows


def group_sizes(poses: Float[Array, "inputs ... batch"], size: int) -> dict[str, int]:
    """The inputs in a group that fits a CPU's cache, and in one that keeps an accelerator busy."""
    inputs, batch = poses.shape[0], poses.shape[-1]
    # Any grouping gives the same result, so a guess will do for an exported model's free batch.
    votes = size * (64 if jax.export.is_symbolic_dim(batch) else batch)

    def largest_within(budget: int) -> int:
        fitting = range(1, min(inputs, budget // max(votes, 1)) + 1)
        return max((count for count in fitting if inputs % count == 0), default=1)

    # On a CPU, XLA sums over the leading axis of longer rows twenty times more slowly.
    on_cpu = largest_within(2**18) if votes <= 2**14 else 1
    return {"cpu": on_cpu, "default": largest_within(2**26)}
