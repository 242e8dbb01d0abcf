"""The agreement and the weighted sum, for one output and one tile of inputs at a time.

With the sum over out_dim, or over the inputs, taken first, each is one matrix product:

    û_ij·v_j = u_i·(W_ijᵀ v_j),    Σ_i c_ij û_ij = Σ_i W_ij (c_ij u_i).

What stands in the brackets is the size of the tile's poses, and is made again for the gradient.
"""

import math
from functools import partial

import jax
import jax.export
import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.routing.fast.groups import batch_first, batch_last
from capsjax.routing.fast.platforms import by_platform
from capsjax.routing.numerics import product, wide_type

_recomputed = partial(jax.checkpoint, prevent_cse=False)


@jax.jit
def agreement(poses: Array, weights: Array, outputs: Array) -> Array:
    leading, inputs = poses.shape[:-2], poses.shape[-2]
    outputs = batch_last(outputs, leading)

    @_recomputed
    def term(tile: Array, matrix: Array, output: Array) -> Array:
        pulled = product("ke,eb->kb", matrix, output, poses.dtype)
        # Fused with the sum below, the product takes a CPU five times as long.
        pulled = jax.lax.optimization_barrier(pulled)
        return jnp.sum(pulled.reshape(tile.shape) * tile, axis=0)

    def of_tile(tile: Array, matrices: Array) -> Array:
        return jax.lax.map(lambda each: term(tile, *each), (matrices, outputs))

    def in_tiles(count: int) -> Array:
        tiles = (_cut(batch_last(poses, leading), count), _matrices(weights, count))
        terms = jax.lax.map(lambda each: of_tile(*each), tiles)
        return batch_first(jax.lax.collapse(terms.swapaxes(1, 2), 0, 2)[:inputs], leading)

    return by_platform(in_tiles, **_tile_counts(poses))


@jax.jit
def weighted_sum(poses: Array, weights: Array, couplings: Array) -> Array:
    leading = poses.shape[:-2]

    @_recomputed
    def term(tile: Array, matrix: Array, shares: Array) -> Array:
        return product("ke,kb->eb", matrix, jax.lax.collapse(shares * tile, 0, 2), poses.dtype)

    def add_tile(total: Array, tile: tuple[Array, Array, Array]) -> tuple[Array, None]:
        return total + jax.lax.map(lambda each: term(tile[0], *each), tile[1:]), None

    def in_tiles(count: int) -> Array:
        tiles, shares = (_cut(batch_last(x, leading), count) for x in (poses, couplings))
        # Zeros like the poses also vary over the same devices, as `shard_map` demands.
        zeros = jnp.zeros_like(tiles, wide_type(poses.dtype), (*weights.shape[2:], tiles.shape[-1]))
        total, _ = jax.lax.scan(add_tile, zeros, (tiles, _matrices(weights, count), shares))
        return batch_first(total, leading)

    return by_platform(in_tiles, **_tile_counts(poses))


def _tile_counts(poses: Array) -> dict[str, int]:
    """Into how many tiles the poses go, so that one fits a CPU's cache or an accelerator."""
    inputs, in_dim = poses.shape[-2:]
    batch = math.prod(poses.shape[:-2])
    size = inputs * in_dim * (64 if jax.export.is_symbolic_dim(batch) else batch)
    budgets = {"cpu": 2**19, "default": 2**26}
    return {name: max(min(math.ceil(size / each), inputs), 1) for name, each in budgets.items()}


def _cut(x: Float[Array, "inputs size *rest"], count: int) -> Float[Array, "count size tile *rest"]:
    """The inputs that fill the last tile are zero."""
    tile = math.ceil(len(x) / count)
    x = jnp.pad(x, [(0, count * tile - len(x)), *[(0, 0)] * (x.ndim - 1)])
    return x.reshape(count, tile, *x.shape[1:]).swapaxes(1, 2)


def _matrices(weights: Array, count: int) -> Float[Array, "count outputs in_dim*tile out_dim"]:
    return jax.lax.collapse(_cut(weights, count), 1, 3).swapaxes(1, 2)
