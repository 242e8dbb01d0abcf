"""The agreement and the weighted sum, for one output and one tile of inputs at a time.

Both are derivatives of T = Σ_ij c_ij (W_ij u_i)·v_j, which is linear in each of its four arguments.
With the pulled outputs p_ij = W_ijᵀ v_j and the spread poses s_ij = c_ij u_i,

    ∂T/∂c_ij = u_i·p_ij    (the agreement),       ∂T/∂u_i = Σ_j c_ij p_ij,
    ∂T/∂v_j = Σ_i W_ij s_ij    (the weighted sum),    ∂T/∂W_ij = Σ_examples v_j s_ijᵀ.

So the gradient of either is the other three, with its cotangent as the missing argument. For one
output, p and s are the size of the tile's poses, and no vote is ever formed.
"""

import math
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.derivatives import with_gradient
from capsjax.fusion import short_dot
from capsjax.routing.fast.groups import batch_first, batch_last
from capsjax.routing.fast.platforms import by_platform
from capsjax.routing.numerics import product, wide_type, widen


@jax.jit
def agreement(poses: Array, weights: Array, outputs: Array) -> Array:
    def gradient(poses: Array, weights: Array, outputs: Array, couplings: Array) -> Any:
        by = _derivatives(poses, weights, couplings, outputs)
        return by["poses"], by["weights"], by["outputs"]

    def value(poses: Array, weights: Array, outputs: Array) -> Array:
        return _derivatives(poses, weights, None, outputs)["couplings"]

    return with_gradient(value, gradient)(poses, widen(weights), widen(outputs))


@jax.jit
def weighted_sum(poses: Array, weights: Array, couplings: Array) -> Array:
    def gradient(poses: Array, weights: Array, couplings: Array, outputs: Array) -> Any:
        by = _derivatives(poses, weights, couplings, outputs)
        return by["poses"], by["weights"], by["couplings"]

    def value(poses: Array, weights: Array, couplings: Array) -> Array:
        return _derivatives(poses, weights, couplings, None)["outputs"]

    return with_gradient(value, gradient)(poses, widen(weights), widen(couplings))


@jax.jit
def _derivatives(
    poses: Array, weights: Array, couplings: Array | None, outputs: Array | None
) -> dict[str, Array]:
    """T's derivative by each argument that the given ones allow. An unused one costs nothing."""
    leading, (inputs, in_dim, *out_shape) = poses.shape[:-2], weights.shape
    dtype, wide = poses.dtype, wide_type(poses.dtype)
    poses, couplings, outputs = jax.tree.map(
        lambda x: batch_last(x, leading), (poses, couplings, outputs)
    )

    def of_output(tile: Array, matrix: Array, shares: Any, output: Any) -> dict[str, Array]:
        by = {}
        if output is not None:
            pulled = product("ek,eb->kb", matrix, output, dtype).reshape(tile.shape)
            by["couplings"] = short_dot(pulled, tile, axis=0)[0]
        if shares is not None:
            spread = jax.lax.collapse(shares * tile, 0, 2)
            by["outputs"] = product("ek,kb->eb", matrix, spread, dtype)
            if output is not None:
                by["poses"] = (shares * pulled).astype(wide)  # pyright: ignore[reportPossiblyUnboundVariable]
                by["weights"] = product("kb,be->ke", spread, output.T, dtype)
        return by

    def of_tile(total: Array, arrays: tuple[Array, Array, Any]) -> tuple[Array, Any]:
        tile, matrices, shares = arrays

        def add(by_poses: Array, each: tuple[Array, Any, Any]) -> tuple[Array, Any]:
            by = of_output(tile, *each)
            return by_poses + by.pop("poses", 0), by

        by_poses, by = jax.lax.scan(add, jnp.zeros_like(tile, wide), (matrices, shares, outputs))
        return total + by.pop("outputs", 0), by | {"poses": by_poses}

    def in_tiles(count: int) -> dict[str, Array]:
        tiles, matrices, shares = jax.tree.map(
            lambda x: _cut(x, count), (poses, weights, couplings)
        )
        matrices = jax.lax.collapse(matrices, 1, 3).transpose(0, 2, 3, 1)
        # Zeros like the poses also vary over the same devices, as `shard_map` demands.
        zeros = jnp.zeros_like(poses, wide, (*out_shape, poses.shape[-1]))
        total, by = jax.lax.scan(of_tile, zeros, (tiles, matrices, shares))
        by_weights = by.pop("weights", None)
        by = {name: _joined(x, inputs) for name, x in by.items()} | {"outputs": total}
        by = {name: batch_first(x, leading) for name, x in by.items()}
        if by_weights is not None:
            by_weights = by_weights.reshape(count, out_shape[0], in_dim, -1, out_shape[1])
            by["weights"] = _joined(jnp.moveaxis(by_weights, 1, 3), inputs)
        return by

    return by_platform(in_tiles, **_tile_counts(*poses.shape))


def _tile_counts(inputs: int, in_dim: int, batch: int) -> dict[str, int]:
    """Into how many tiles the poses go, so that one fits a CPU's cache or an accelerator."""
    size = inputs * in_dim * (64 if jax.export.is_symbolic_dim(batch) else batch)
    budgets = {"cpu": 2**20, "default": 2**26}
    return {name: max(min(math.ceil(size / each), inputs), 1) for name, each in budgets.items()}


def _cut(x: Float[Array, "inputs size *rest"], count: int) -> Float[Array, "count size tile *rest"]:
    """The inputs that fill the last tile are zero."""
    tile = math.ceil(len(x) / count)
    x = jnp.pad(x, [(0, count * tile - len(x)), *[(0, 0)] * (x.ndim - 1)])
    return x.reshape(count, tile, *x.shape[1:]).swapaxes(1, 2)


def _joined(x: Array, inputs: int) -> Array:
    """Undoes `_cut`."""
    return jax.lax.collapse(x.swapaxes(1, 2), 0, 2)[:inputs]
