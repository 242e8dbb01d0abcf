"""Heinsen's routing, with the inputs as the last axis."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.routing.masks import Mask, count_kept, kept
from capsjax.routing.numerics import layer_norm, product, widen
from capsjax.routing.weights import HeinsenWeights
from capsjax.routing.windows import Window


def route(
    poses: Array, mask: Mask, weights: HeinsenWeights, iterations: int, window: Window | None
) -> tuple[Array, Array]:
    """The output poses and the couplings."""
    columns = poses.mT if window is None else jnp.concatenate(window.cells(poses.mT), axis=-1)
    leading = columns.shape[:-2]
    flat = jax.tree.map(
        lambda x: x.reshape(math.prod(leading), *x.shape[len(leading) :]), (columns, mask)
    )
    out = _rounds(flat[0], flat[1], weights, iterations)
    return jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]), out)


def _rounds(
    poses: Float[Array, "batch in_dim inputs"],
    mask: Mask,
    weights: HeinsenWeights,
    iterations: int,
) -> tuple[Array, Array]:
    (batch, _, inputs), dtype, outputs = poses.shape, poses.dtype, len(weights.vote_scale)
    shrink = count_kept(poses.mT, mask) ** -0.5
    gate = jax.nn.sigmoid(shrink * jnp.sum(widen(poses) * weights.gate.T, 1) + weights.gate_bias)
    gate = kept(gate, mask)
    gated = poses * gate[:, None]

    def beta(bias: Array, slope: Array | None) -> Array:
        bias = jnp.broadcast_to(bias.T, (outputs, inputs))
        return bias if slope is None else bias + product("dj,bdi->bji", slope, poses, dtype)

    use, ignore = beta(weights.use, weights.use_slope), beta(weights.ignore, weights.ignore_slope)

    def combine(couplings: Array | float) -> Array:
        credit = (use + ignore) * couplings - ignore  # φ/f
        if credit.ndim == 2:
            # In the first iteration all examples share it, which makes these plain matrix products.
            mixed = product("bdi,ji->bdj", gated, credit, dtype).mT
            total = product("bi,ji->bj", gate, credit, dtype)
        else:
            mixed = product("bji,bdi->bjd", credit, gated, dtype)
            total = jnp.sum(credit * gate[:, None], axis=-1)
        mixed = shrink[..., None] * mixed * weights.vote_scale
        out = product("bjd,de->bje", mixed, weights.vote_matrix, dtype)
        return out + total[..., None] * weights.vote_bias

    def couple(out: Array) -> Array:
        predicted = product("bje,ed->bjd", layer_norm(out), weights.prediction_matrix, dtype)
        predicted = predicted * weights.prediction_scale + weights.prediction_bias
        scores = product("bjd,bdi->bji", predicted, poses, dtype)
        return _share_sigmoids(scores * weights.score_scale.T + weights.score_bias.T)

    out = combine(1 / outputs)
    couplings = jnp.full((batch, outputs, inputs), 1 / outputs, out.dtype)
    if iterations > 1:
        couplings = couple(jax.lax.fori_loop(2, iterations, lambda _, v: combine(couple(v)), out))
        out = combine(couplings)
    return out, couplings.mT


@jax.custom_jvp
def _share_sigmoids(scores: Float[Array, "batch outputs inputs"]) -> Array:
    """softmax_j(ln σ(s_j)) = σ(s_j)/Σ_k σ(s_k), with one exponential and no logarithm."""
    # These are σ(s)·exp(−shift), of which the largest is at least ½ however low the scores are.
    shift = jnp.minimum(scores.max(axis=1, keepdims=True), 0)
    sigmoids = 1 / (jnp.exp(shift) + jnp.exp(shift - scores))
    return sigmoids * (1 / sigmoids.sum(axis=1, keepdims=True))


@_share_sigmoids.defjvp
def _share_sigmoids_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    shares = _share_sigmoids(*primals)
    change = shares * jax.nn.sigmoid(-primals[0]) * tangents[0]
    return shares, change - shares * change.sum(axis=1, keepdims=True)
