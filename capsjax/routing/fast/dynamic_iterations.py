"""Dynamic routing without the vote tensor: the iterations, and their gradient written by hand.

Iteration k has the history h_k = h_(k−1) + squash(s_(k−1)), from h_0 = 0, and `Tiles` turns that
into its sum s_k. Only these small arrays are kept. The backward pass walks the iterations in
reverse to find every s̄_k, and then asks `Tiles` once for the gradients of the poses and the
weights.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from capsjax.derivatives import varying_alike
from capsjax.routing.fast.dynamic_tiles import Outputs, Tiles
from capsjax.routing.numerics import wide_type
from capsjax.routing.squashing import Squash
from capsjax.routing.votes import summed_votes


def route_in_tiles(
    poses: Float[Array, "*batch inputs in_dim"],
    weights: Float[Array, "inputs in_dim outputs out_dim"],
    iterations: int,
    squash: Squash,
    stop_gradient: bool,
) -> tuple[Outputs, Float[Array, "*batch inputs outputs"]]:
    """The output poses and the couplings of `dynamic_routing`, for two or more iterations."""
    shape = (*poses.shape[:-2], *weights.shape[2:])
    poses, weights = varying_alike(poses, jnp.asarray(weights, poses.dtype))
    # A squash may hold learned parameters, which need their gradients too. JAX caches this by
    # the function, so a new lambda stands for a squash that is unhashable or has changed.
    pure_squash, parameters = jax.closure_convert(
        lambda sums: squash(sums), jnp.zeros_like(poses, wide_type(poses.dtype), shape)
    )
    poses, weights, parameters = varying_alike(poses, weights, parameters)
    sums, history = _rounds(iterations, pure_squash, stop_gradient, poses, weights, parameters)  # pyright: ignore[reportGeneralTypeIssues]
    couplings = Tiles(poses, weights).couplings(history)
    return squash(sums), lax.stop_gradient(couplings) if stop_gradient else couplings


def _forward(
    iterations: int,
    squash: Callable[..., Array],
    stop_gradient: bool,
    poses: Array,
    weights: Array,
    parameters: list[Array],
) -> tuple[tuple[Outputs, Outputs], tuple]:
    tiles = Tiles(poses, weights)

    def advance(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        sums, histories = state
        history = histories[k - 1] + squash(sums[k - 1], *parameters)
        return sums.at[k].set(tiles.sums(history)), histories.at[k].set(history)

    first = summed_votes(poses, weights) / weights.shape[2]
    zeros = jnp.zeros_like(first, shape=(iterations, *first.shape))
    sums, histories = lax.fori_loop(1, iterations, advance, (zeros.at[0].set(first), zeros))
    return (sums[-1], histories[-1]), (poses, weights, parameters, sums, histories)


def _backward(
    iterations: int,
    squash: Callable[..., Array],
    stop_gradient: bool,
    saved: tuple,
    bars: tuple[Outputs, Outputs],
) -> tuple[Array, Array, list[Array]]:
    poses, weights, parameters, sums, histories = saved
    tiles = Tiles(poses, weights)

    def retreat(step: Array, state: tuple) -> tuple:
        k = iterations - step
        sums_bars, history_bar, parameters_bar = state
        history_bar += tiles.history_gradient(histories[k], sums_bars[k])
        out, pull_back = jax.vjp(squash, sums[k - 1], *parameters)
        sums_bar, *shares = pull_back(history_bar.astype(out.dtype))
        parameters_bar = jax.tree.map(jnp.add, parameters_bar, shares)
        return sums_bars.at[k - 1].set(sums_bar), history_bar, parameters_bar

    sums_bars = jnp.zeros_like(sums).at[-1].set(bars[0])
    parameters_bar = [jnp.zeros_like(x) for x in parameters]
    if stop_gradient:
        poses_bar, weights_bar = tiles.gradients(histories[-1:], sums_bars[-1:], None)
    else:
        state = (sums_bars, bars[1], parameters_bar)
        sums_bars, _, parameters_bar = lax.fori_loop(1, iterations, retreat, state)
        uniform_bar = sums_bars[0] / weights.shape[2]
        poses_bar, weights_bar = tiles.gradients(histories[1:], sums_bars[1:], uniform_bar)
    return poses_bar.astype(poses.dtype), weights_bar.astype(weights.dtype), parameters_bar


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _rounds(*arguments: Any) -> tuple[Outputs, Outputs]:
    """The last iteration's sum and history."""
    return _forward(*arguments)[0]


_rounds.defvjp(_forward, _backward)
