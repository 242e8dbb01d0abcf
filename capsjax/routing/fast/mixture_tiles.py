"""The iterations of EM and VB routing and their gradient, arranged for a CPU.

A matrix vote takes only `side` multiplications a number, which is less than reading it from memory.
So every sum below makes the offsets δ_ij = V_ij − μ_j again within its own loop. With π for the
precision, the logits ℓ, the weights w = a·R(ℓ) and the moments are

    ℓ_ij = prior_j − Σ_h π_jh δ_ijh²,
    N_j = Σ_i w_ij,    F_j = Σ_i w_ij δ_ij,    S_j = Σ_i w_ij δ_ij².

With a bar for a gradient, the backward pass needs the same two kinds of sum:

    w̄_ij = N̄_j + Σ_h (F̄_jh + S̄_jh δ_ijh) δ_ijh,    π̄_j = −Σ_i ℓ̄_ij δ_ij²,
    δ̄_ij = w_ij (F̄_j + 2 S̄_j δ_ij) − 2 ℓ̄_ij π_j δ_ij,    μ̄_j = −Σ_i δ̄_ij.

Only δ̄ is stored, a tile of inputs at a time, for the two products that give M̄ and W̄.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from capsjax.derivatives import with_gradient
from capsjax.fusion import added, materialized, stored
from capsjax.routing.fast.moments import Fit, Moments

LONGEST_SIDE = 4  # a loop's terms, and its time to compile, grow with the cube of the side
_TILE = 4  # inputs; with more, a loop reads more rows than the cache can follow

_Poses = Float[Array, "inputs side side batch"]  # Mᵀ
_Transforms = Float[Array, "inputs side outputs side"]
_Pairs = Float[Array, "inputs outputs batch"]
_Entries = Float[Array, "outputs side side batch"]


def iterate(
    poses: Float[Array, "inputs dim batch"],
    activations: Float[Array, "inputs batch"],
    transforms: _Transforms,
    iterations: int,
    update: Callable[[Array, Moments], Fit],
    couple: Callable[[_Pairs], _Pairs],
) -> tuple[Fit, _Pairs]:
    """The last Gaussians, and the couplings R = couple(ℓ) that they were fitted to."""
    (inputs, side, outputs, _), dtype = transforms.shape, activations.dtype
    matrices = materialized(poses.astype(dtype)).reshape(inputs, side, side, -1).swapaxes(1, 2)
    transforms = jnp.asarray(transforms, poses.dtype).astype(dtype)
    arrays = (materialized(matrices), materialized(activations), transforms)

    def refit(number: Array, state: tuple[Fit, _Pairs]) -> tuple[Fit, _Pairs]:
        moments, couplings = _coupled_moments(arrays, state[0], couple)
        return jax.checkpoint(update)(number, moments), couplings

    first = update(jnp.asarray(1), _uniform_moments(*arrays))
    uniform = jnp.full_like(matrices, 1 / outputs, shape=(inputs, outputs, poses.shape[-1]))
    return lax.fori_loop(2, iterations + 1, refit, (first, uniform))


def _uniform_moments(poses: _Poses, activations: Array, transforms: _Transforms) -> Moments:
    """The moments about 0 under R = 1/n. Then a_i goes with the pose, and the sums are products.

    V² = Σ_kl (M_k M_l)(W_k W_l) is itself a vote, of the pairs of M's columns and of W's rows.
    """
    _, side, outputs, _ = transforms.shape
    shares = (activations / outputs)[:, None, None]

    def summed_votes(poses: Array, transforms: Array) -> Array:
        matrix = lax.collapse(lax.collapse(transforms, 0, 2), 1).T
        total = matrix @ lax.collapse(lax.collapse(shares * poses, 0, 2), 1)
        return total.reshape(outputs, side**2, -1)

    def pairs(x: Array) -> Array:
        return jnp.concatenate([x[:, k, None] * x[:, k:] for k in range(side)], axis=1)

    twice = (2 - np.equal(*np.triu_indices(side)))[:, None, None].astype(transforms.dtype)
    mass = jnp.broadcast_to(shares.sum(axis=0), (outputs, 1, poses.shape[-1]))
    squares = summed_votes(pairs(poses), pairs(transforms) * twice)
    return Moments(jnp.zeros_like(squares), mass, summed_votes(poses, transforms), squares)


def _coupled_moments(
    given: tuple[_Poses, Array, _Transforms], fit: Fit, couple: Callable[[_Pairs], _Pairs]
) -> tuple[Moments, _Pairs]:
    def weigh(logits: _Pairs, activations: Array) -> tuple[_Pairs, _Pairs]:
        couplings = couple(logits)
        return activations[:, None] * couplings, couplings

    def forward(*arrays: Array) -> Any:
        poses, activations, transforms, mean, precision, prior = arrays
        votes = (poses, transforms, mean)
        weights, couplings = weigh(_quadratic(votes, prior, None, -precision), activations)
        return (weights.sum(axis=0), *_moments(votes, weights)), couplings

    def gradient(*arrays: Any) -> tuple[Array, ...]:
        poses, activations, transforms, mean, precision, prior, (sums_bar, couplings_bar) = arrays
        votes, (_, first_bar, second_bar) = (poses, transforms, mean), sums_bar
        logits = _quadratic(votes, prior, None, -precision)
        (weights, _), pull_back = jax.vjp(weigh, logits, activations)
        logits_bar, activations_bar = pull_back((_quadratic(votes, *sums_bar), couplings_bar))
        slopes = (first_bar, 2 * second_bar, -2 * precision)
        poses_bar, transforms_bar, mean_bar, squares = _pull(votes, weights, logits_bar, slopes)
        return poses_bar, activations_bar, transforms_bar, mean_bar, -squares, logits_bar.sum(0)

    entries = (len(fit.mean), *given[0].shape[1:])
    gaussians = (fit.mean.reshape(entries), fit.precision.reshape(entries), fit.prior)
    (mass, *sums), couplings = with_gradient(forward, gradient)(*given, *gaussians)
    first, second = (x.reshape(fit.mean.shape) for x in sums)
    return Moments(fit.mean, mass[:, None], first, second), couplings


@stored
def _quadratic(
    votes: tuple[_Poses, _Transforms, _Entries],
    constant: Float[Array, "outputs batch"],
    linear: _Entries | None,
    square: _Entries,
) -> _Pairs:
    """constant + Σ_h (linear_h + square_h δ_h) δ_h."""
    poses, transforms, mean = votes
    sides = range(poses.shape[1])
    rows = [[poses[:, k, p, None] for k in sides] for p in sides]
    columns = [[transforms[:, k, :, q, None] for k in sides] for q in sides]

    def term(q: int, p: int) -> Array:
        offsets = added(map(jnp.multiply, rows[p], columns[q])) - mean[:, q, p]
        slope = square[:, q, p] * offsets
        return (slope if linear is None else slope + linear[:, q, p]) * offsets

    return constant + added(itertools.starmap(term, itertools.product(sides, sides)))


def _offsets(poses: Array, transforms: Array, mean: _Entries) -> Array:
    """δ of one input, or of a tile."""
    sides = range(poses.shape[-2])
    terms = (poses[..., k, None, None, :, :] * transforms[..., k, :, :, None, None] for k in sides)
    return added(terms) - mean


def _adding(power: int) -> Callable[..., _Entries]:
    @stored
    def add(total: _Entries, poses: Array, transforms: Array, mean: Array, weights: Array) -> Array:
        offsets = (_offsets(poses[i], transforms[i], mean) for i in range(_TILE))
        return total + added(weights[i, :, None, None] * x**power for i, x in enumerate(offsets))

    return add


_add_first, _add_second = _adding(1), _adding(2)
_matmul = stored(jnp.matmul)


def _tiles(*arrays: Array) -> list[Array]:
    """The inputs that fill the last tile are zero, and so are their weights."""
    padded = (jnp.pad(x, [(0, -len(x) % _TILE)] + [(0, 0)] * (x.ndim - 1)) for x in arrays)
    return [x.reshape(-1, _TILE, *x.shape[1:]) for x in padded]


def _moments(votes: tuple[Array, ...], weights: _Pairs) -> tuple[_Entries, _Entries]:
    """F and S."""
    *factors, mean = votes

    def add(sums: tuple[Array, ...], tile: list[Array]) -> tuple[Any, None]:
        arrays = (*tile[:2], mean, tile[2])
        return (_add_first(sums[0], *arrays), _add_second(sums[1], *arrays)), None

    (first, second), _ = lax.scan(add, (jnp.zeros_like(mean),) * 2, _tiles(*factors, weights))
    return first, second


@stored
def _offsets_bar(
    votes: tuple[Array, ...], weights: Array, logits_bar: Array, slopes: tuple[Array, ...]
) -> Array:
    weights, logits_bar = weights[:, :, None, None], logits_bar[:, :, None, None]
    return weights * slopes[0] + (weights * slopes[1] + logits_bar * slopes[2]) * _offsets(*votes)


def _pull(
    votes: tuple[Array, ...], weights: _Pairs, logits_bar: _Pairs, slopes: tuple[Array, ...]
) -> tuple[_Poses, _Transforms, _Entries, _Entries]:
    """M̄, W̄, μ̄ and Σ_i ℓ̄ δ²."""
    *factors, mean = votes

    def add(sums: tuple[Array, ...], tile: list[Array]) -> tuple[Any, Any]:
        poses, transforms, weights, logits_bar = tile
        bar = _offsets_bar((poses, transforms, mean), weights, logits_bar, slopes)
        sums = sums[0] - added(bar), _add_second(sums[1], poses, transforms, mean, logits_bar)
        bar = lax.collapse(lax.collapse(bar, 3), 1, 3)
        poses_bar = lax.collapse(transforms, 2) @ bar
        transforms_bar = _matmul(bar, lax.collapse(poses, 2).mT).mT
        return sums, (poses_bar.reshape(poses.shape), transforms_bar.reshape(transforms.shape))

    tiles = _tiles(*factors, weights, logits_bar)
    sums, bars = lax.scan(add, (jnp.zeros_like(mean),) * 2, tiles)
    poses_bar, transforms_bar = (lax.collapse(x, 0, 2)[: len(weights)] for x in bars)
    return poses_bar, transforms_bar, sums[0], sums[1]
