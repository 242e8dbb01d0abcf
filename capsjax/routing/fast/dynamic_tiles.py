"""Dynamic routing's sums over the inputs, a few inputs at a time, arranged for a CPU.

The logits are û_ij·h_j, where the history h is the sum of all earlier outputs. The softmax is over
j, so an iteration's sum s has one term per input, and that term needs no other input:

    s_j = Σ_i c_ij û_ij,    û_ij = W_ij u_i,    c_ij = softmax_j(û_ij·h_j).

A tile of inputs makes its votes in the cache, adds its terms and forgets them. So does the
backward pass. With a bar for a gradient, and b for the logits:

    p_ij = c_ij û_ij·s̄_j,    b̄_ij = p_ij − c_ij Σ_k p_ik,    h̄_j = Σ_i b̄_ij û_ij.

All iterations share the votes, whose gradient is g_ij = Σ_k (c_ij s̄_j + b̄_ij h_j). So one last
sweep serves them all: ū_i = Σ_j W_ijᵀ g_ij and W̄_ij = Σ_examples g_ij u_iᵀ.

Within a tile, examples are the last axis (the "lanes"), so each step is arithmetic on long rows.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from capsjax.fusion import short_dot, stored
from capsjax.routing.numerics import widen

_LANES = 128  # Examples that are routed together: enough to make long rows.
_TILE_VOTES = 2**20  # How many numbers a tile's votes should hold at most.
_TILE_INPUTS = 8  # The sum over a tile is written out term by term, so it must be short.

Outputs = Float[Array, "*batch outputs out_dim"]
_Votes = Float[Array, "tile outputs out_dim lanes"]
_Shares = Float[Array, "tile outputs 1 lanes"]
_Targets = Float[Array, "outputs out_dim lanes"]


class Tiles:
    """Poses and weights, cut into chunks of examples and tiles of inputs."""

    def __init__(
        self,
        poses: Float[Array, "*batch inputs in_dim"],
        weights: Float[Array, "inputs in_dim outputs out_dim"],
    ) -> None:
        self.leading, self.inputs = poses.shape[:-2], weights.shape[0]
        self.lanes = _count_lanes(math.prod(self.leading))
        fitting = _TILE_VOTES // (_LANES * math.prod(weights.shape[2:]))
        most = min(max(fitting, 2), _TILE_INPUTS)
        tile = min(range(most, most // 2, -1), key=lambda size: -self.inputs % size)

        def cut(x: Array, axis: int) -> Array:
            # The inputs that fill the last tile are zero, and so are their votes.
            widths = [(0, -self.inputs % tile if each == axis else 0) for each in range(x.ndim)]
            return jnp.pad(x, widths).reshape(*x.shape[:axis], -1, tile, *x.shape[axis + 1 :])

        self.poses = cut(self._to_lanes(widen(poses)), axis=1)
        self.weights = cut(widen(weights), axis=0)

    def sums(self, history: Outputs) -> Outputs:
        """s, for the iteration that has this history."""
        return self._sum_votes(_couplings, history)

    def history_gradient(self, history: Outputs, sums_bar: Outputs) -> Outputs:
        """h̄, through the iteration that has this history."""
        return self._sum_votes(lambda *arrays: _shares(*arrays)[1], history, sums_bar)

    def gradients(
        self,
        histories: Float[Array, "iterations *batch outputs out_dim"],
        sums_bars: Float[Array, "iterations *batch outputs out_dim"],
        uniform_bar: Outputs | None,
    ) -> tuple[Float[Array, "*batch inputs in_dim"], Float[Array, "inputs in_dim outputs out_dim"]]:
        """ū and W̄. `uniform_bar` is the gradient of the first iteration's Σ_i û_ij.

        Without it, the couplings count as constants.
        """
        to_lanes = jax.vmap(self._to_lanes, out_axes=1)
        first = None if uniform_bar is None else self._to_lanes(uniform_bar)

        def of_chunk(weights_bar: Array, chunk: tuple) -> tuple[Array, Array]:
            poses, *gradients = chunk
            poses_bar, share = lax.map(
                lambda tile: _gradients(*tile, *gradients), (poses, self.weights)
            )
            return weights_bar + share, poses_bar

        chunks = (self.poses, to_lanes(histories), to_lanes(sums_bars), first)
        weights_bar, poses_bar = lax.scan(of_chunk, jnp.zeros_like(self.weights), chunks)
        return self._join(poses_bar), lax.collapse(weights_bar, 0, 2)[: self.inputs]

    def couplings(self, history: Outputs) -> Float[Array, "*batch inputs outputs"]:
        """c, for the iteration that has this history, in a form that JAX can differentiate well."""
        history = self._to_lanes(history)

        @partial(jax.checkpoint, prevent_cse=False)
        def of_tile(tile: tuple[Array, Array]) -> Array:
            return jax.nn.softmax(jnp.einsum("cidb,idje,cjeb->cijb", *tile, history), axis=2)

        tiles = lax.map(of_tile, (self.poses.swapaxes(0, 1), self.weights))
        return self._join(tiles.swapaxes(0, 1))

    def _sum_votes(self, weigh: Callable[..., _Shares], *targets: Outputs) -> Outputs:
        """Σ_i weigh(û, *targets)_ij û_ij."""

        def of_chunk(chunk: tuple[Array, ...]) -> _Targets:
            poses, *targets = chunk

            def add(total: _Targets, tile: tuple[Array, Array]) -> tuple[_Targets, None]:
                votes = _votes(*tile)
                return total + short_dot(votes, weigh(votes, *targets), axis=0)[0], None

            return lax.scan(add, jnp.zeros_like(targets[0]), (poses, self.weights))[0]

        return self._from_lanes(lax.map(of_chunk, (self.poses, *map(self._to_lanes, targets))))

    def _to_lanes(self, x: Array) -> Array:
        # A chunk takes every k-th example, so it draws on all shards of a sharded batch.
        return jnp.moveaxis(x.reshape(self.lanes, -1, *x.shape[-2:]), 0, -1)

    def _from_lanes(self, x: Array) -> Array:
        return jnp.moveaxis(x, -1, 0).reshape(*self.leading, *x.shape[1:-1])

    def _join(self, x: Float[Array, "chunks tiles tile size lanes"]) -> Array:
        return self._from_lanes(lax.collapse(x, 1, 3)[:, : self.inputs])


def _count_lanes(batch: int) -> int:
    """The least divisor of the batch, from `_LANES` up, that fills whole vectors on all devices."""
    step = math.gcd(batch, 8 * jax.device_count())
    return next((n for n in range(step, batch, step) if n >= _LANES and batch % n == 0), batch)


@stored
def _votes(
    poses: Float[Array, "tile in_dim lanes"], weights: Float[Array, "tile in_dim outputs out_dim"]
) -> _Votes:
    return short_dot(weights[..., None], poses[:, :, None, None], axis=1)[:, 0]


@stored
def _agreement(votes: _Votes, targets: _Targets) -> _Shares:
    return short_dot(votes, targets[None], axis=2)


_softmax = stored(partial(jax.nn.softmax, axis=1))
_multiply = stored(jnp.multiply)
_centre = stored(lambda p, c: p - c * p.sum(axis=1, keepdims=True))
_matmul = stored(jnp.matmul)


def _couplings(votes: _Votes, history: _Targets) -> _Shares:
    return _softmax(_agreement(votes, history))


def _shares(votes: _Votes, history: _Targets, sums_bar: _Targets) -> tuple[_Shares, _Shares]:
    """c and b̄."""
    couplings = _couplings(votes, history)
    return couplings, _centre(_multiply(couplings, _agreement(votes, sums_bar)), couplings)


def _gradients(
    poses: Float[Array, "tile in_dim lanes"],
    weights: Float[Array, "tile in_dim outputs out_dim"],
    histories: Float[Array, "iterations outputs out_dim lanes"],
    sums_bars: Float[Array, "iterations outputs out_dim lanes"],
    uniform_bar: _Targets | None,
) -> tuple[Array, Array]:
    """ū and W̄ of one tile."""
    votes = _votes(poses, weights)
    couplings, logits_bars = lax.map(lambda each: _shares(votes, *each), (histories, sums_bars))
    votes_bar = short_dot(couplings, sums_bars[:, None], axis=0)
    if uniform_bar is not None:
        votes_bar += short_dot(logits_bars, histories[:, None], axis=0) + uniform_bar[None, None]
    votes_bar = lax.collapse(votes_bar[0], 1, 3)
    weights_bar = _matmul(votes_bar, poses.mT).mT.reshape(weights.shape)
    return lax.collapse(weights, 2) @ votes_bar, weights_bar
