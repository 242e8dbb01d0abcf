"""The agreement and the weighted sum, for one output and one tile of inputs at a time.

Both are derivatives of T = Σ_ij c_ij (W_ij u_i)·v_j, which is linear in each of its four arguments.
With the pulled outputs p_ij = W_ijᵀ v_j and the spread poses s_ij = c_ij u_i,

    ∂T/∂c_ij = u_i·p_ij    (the agreement),       ∂T/∂u_i = Σ_j c_ij p_ij,
    ∂T/∂v_j = Σ_i W_ij s_ij    (the weighted sum),    ∂T/∂W_ij = Σ_examples v_j s_ijᵀ.

So the gradient of either is the other three, with its cotangent as the missing argument. For one
output, p and s are the size of the tile's poses, and no vote is ever formed.

If the inputs share W_j, then p_j and Σ_i s_ij are small, and each sum is two plain products.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.export
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from capsjax.derivatives import with_gradient
from capsjax.fusion import short_dot
from capsjax.routing.fast.groups import batch_first, batch_last, spare_examples, with_batch
from capsjax.routing.fast.platforms import by_platform
from capsjax.routing.numerics import product, wide_type, widen
from capsjax.routing.votes import is_shared


class _By(NamedTuple):
    """T's derivatives. One that needs an argument which was not given is `None` or zero."""

    poses: Any = None
    weights: Any = None
    couplings: Any = None
    outputs: Any = None


@jax.jit
def agreement(poses: Array, weights: Array, outputs: Array) -> Array:
    if is_shared(weights):
        pulled = product("...je,dje->...jd", outputs, weights, poses.dtype)
        return product("...id,...jd->...ij", poses, pulled, poses.dtype)

    def value(poses: Array, weights: Array, outputs: Array) -> Array:
        return _derivatives(poses, weights, None, outputs).couplings

    def gradient(poses: Array, weights: Array, outputs: Array, couplings: Array) -> Any:
        by = _derivatives(poses, weights, couplings, outputs)
        return by.poses, by.weights, by.outputs

    return with_gradient(value, gradient)(poses, widen(weights), widen(outputs))


@jax.jit
def weighted_sum(poses: Array, weights: Array, couplings: Array) -> Array:
    if is_shared(weights):
        mixed = product("...ij,...id->...jd", couplings, poses, poses.dtype)
        return product("...jd,dje->...je", mixed, weights, poses.dtype)

    def value(poses: Array, weights: Array, couplings: Array) -> Array:
        return _derivatives(poses, weights, couplings, None).outputs

    def gradient(poses: Array, weights: Array, couplings: Array, outputs: Array) -> Any:
        by = _derivatives(poses, weights, couplings, outputs)
        return by.poses, by.weights, by.couplings

    return with_gradient(value, gradient)(poses, widen(weights), widen(couplings))


def _derivatives(poses: Array, weights: Array, couplings: Any, outputs: Any) -> _By:
    arguments, sharding = (poses, weights, couplings, outputs), jax.typeof(poses).sharding
    if not any(sharding.spec):
        return _in_tiles(*arguments)
    # An explicit mesh refuses a sum over a split batch, so the compiler follows the axes instead.
    rows = sharding.update(spec=PartitionSpec(*sharding.spec[:-2]))
    whole = None if couplings is None or outputs is None else sharding.update(spec=PartitionSpec())
    splits = _By(sharding, whole, None if outputs is None else rows, rows)
    run: Any = jax.sharding.auto_axes(_in_tiles, out_sharding=splits)
    return run(*arguments)


@jax.jit
def _in_tiles(poses: Array, weights: Array, couplings: Any, outputs: Any) -> _By:
    """Under `jit`, a derivative that is not used costs nothing."""
    leading, (inputs, in_dim, *out_shape) = poses.shape[:-2], weights.shape
    poses, couplings, outputs = jax.tree.map(
        lambda x: batch_last(x, leading), (poses, couplings, outputs)
    )

    batch = poses.shape[-1]

    def in_tiles(setting: tuple[int, int]) -> _By:
        count, spare = setting
        *of_inputs, targets = with_batch((poses, couplings, outputs), batch + spare)
        tiles, shares, matrices = jax.tree.map(lambda x: _cut(x, count), (*of_inputs, weights))
        matrices = jax.lax.collapse(matrices, 1, 3).transpose(0, 2, 3, 1)

        def add_tile(total: Array, tile: tuple[Array, Array, Any]) -> tuple[Array, _By]:
            by = _of_tile(*tile, targets)
            return total if by.outputs is None else total + by.outputs, by._replace(outputs=None)

        # Zeros like the poses also vary over the same devices, as `shard_map` demands.
        zeros = jnp.zeros_like(poses, wide_type(poses.dtype), (*out_shape, batch + spare))
        total, by = jax.lax.scan(add_tile, zeros, (tiles, matrices, shares))
        rows = jax.tree.map(lambda x: _joined(x, inputs), by._replace(weights=None))
        rows = with_batch(rows._replace(outputs=total), batch)
        rows = jax.tree.map(lambda x: batch_first(x, leading), rows)
        if by.weights is None:
            return rows
        by_weights = by.weights.reshape(count, out_shape[0], in_dim, -1, out_shape[1])
        return rows._replace(weights=_joined(jnp.moveaxis(by_weights, 1, 3), inputs))

    counts = _tile_counts(*poses.shape)
    on_cpu = (counts["cpu"], spare_examples(batch))
    return by_platform(in_tiles, cpu=on_cpu, default=(counts["default"], 0))


def _of_tile(
    tile: Float[Array, "in_dim tile batch"],
    matrices: Float[Array, "outputs out_dim in_dim*tile"],
    couplings: Float[Array, "outputs tile batch"] | None,
    outputs: Float[Array, "outputs out_dim batch"] | None,
) -> _By:
    def add_output(by_poses: Array, each: tuple[Array, Any, Any]) -> tuple[Array, _By]:
        (matrix, shares, output), by = each, _By()
        spread = None if shares is None else jax.lax.collapse(shares * tile, 0, 2)
        if spread is not None:
            by = by._replace(outputs=product("ek,kb->eb", matrix, spread, tile.dtype))
        if output is None:
            return by_poses, by
        pulled = product("ek,eb->kb", matrix, output, tile.dtype).reshape(tile.shape)
        by = by._replace(couplings=short_dot(pulled, tile, axis=0)[0])
        if shares is None or spread is None:
            return by_poses, by
        by = by._replace(weights=product("kb,be->ke", spread, output.T, tile.dtype))
        return by_poses + (shares * pulled).astype(by_poses.dtype), by

    zeros = jnp.zeros_like(tile, wide_type(tile.dtype))
    by_poses, by = jax.lax.scan(add_output, zeros, (matrices, couplings, outputs))
    return by._replace(poses=by_poses)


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
