"""Efficient vector routing (Heinsen, 2022)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.routing.chunks import in_chunks
from capsjax.routing.contract import RoutingOutput, check_iterations, check_shapes, check_weights
from capsjax.routing.numerics import length, product, uniform, wide_type, widen
from capsjax.routing.windows import Window


class HeinsenWeights(NamedTuple):
    """The weights of `heinsen_routing`.

    In the form for any number of inputs, every `inputs` axis has size 1, and the two slopes make
    β_use and β_ign affine functions of the input.
    """

    gate: Float[Array, "#inputs in_dim"]  # W_A
    gate_bias: Float[Array, "#inputs"]  # B_A
    vote_scale: Float[Array, "outputs in_dim"]  # W_F1
    vote_matrix: Float[Array, "in_dim out_dim"]  # W_F2
    vote_bias: Float[Array, "outputs out_dim"]  # B_F2
    prediction_matrix: Float[Array, "out_dim in_dim"]  # W_G1
    prediction_scale: Float[Array, "outputs in_dim"]  # W_G2
    prediction_bias: Float[Array, "outputs in_dim"]  # B_G2
    score_scale: Float[Array, "#inputs outputs"]  # W_S
    score_bias: Float[Array, "#inputs outputs"]  # B_S
    use: Float[Array, "#inputs outputs"]  # β_use
    ignore: Float[Array, "#inputs outputs"]  # β_ign
    use_slope: Float[Array, "in_dim outputs"] | None = None
    ignore_slope: Float[Array, "in_dim outputs"] | None = None


_AXES = (
    "#inputs in_dim",
    "#inputs",
    "outputs in_dim",
    "in_dim out_dim",
    "outputs out_dim",
    "out_dim in_dim",
    *["outputs in_dim"] * 2,
    *["#inputs outputs"] * 4,
    *["in_dim outputs"] * 2,
)


def init_heinsen_weights(
    key: Array, inputs: int | None, in_dim: int, outputs: int, out_dim: int
) -> HeinsenWeights:
    """The author's initial weights. `inputs=None` gives the form for any number of inputs."""
    keys = iter(jax.random.split(key, 10))
    rows, unit = inputs or 1, 1 / math.sqrt(in_dim)

    def normal(deviation: float, *shape: int) -> Array:
        return deviation * jax.random.normal(next(keys), shape, jnp.float32)

    if inputs is None:
        betas = [uniform(next(keys), (size, outputs), unit) for size in (1, 1, in_dim, in_dim)]
    else:
        betas = [normal(1, inputs, outputs), normal(1, inputs, outputs)]
    return HeinsenWeights(
        normal(2 * unit, rows, in_dim),
        jnp.zeros(rows, jnp.float32),
        normal(1, outputs, in_dim),
        normal(2 * unit, in_dim, out_dim),
        jnp.zeros((outputs, out_dim), jnp.float32),
        normal(1 / math.sqrt(out_dim), out_dim, in_dim),
        normal(1, outputs, in_dim),
        jnp.zeros((outputs, in_dim), jnp.float32),
        normal(unit, rows, outputs),
        jnp.zeros((rows, outputs), jnp.float32),
        *betas,
    )


def heinsen_routing(
    poses: Float[Array, "*batch inputs in_dim"],
    weights: HeinsenWeights,
    *,
    activations: Float[Array, "*batch inputs"] | None = None,
    iterations: int = 2,
    normalize: bool = True,
) -> RoutingOutput:
    """Gives each input to the outputs that predict it best, without forming votes.

    With ũ_i = u_i/√m, the gate f_i = σ(W_A,i·ũ_i + B_A,i) and R_ij = 1/n, each round computes
    the credit φ_ij = f_i·(β_use,ij R_ij − β_ign,ij (1 − R_ij)) and the output
    v_j = ((Σ_i φ_ij ũ_i) ⊙ W_F1,j) W_F2 + Σ_i φ_ij B_F2,j. Between rounds, each output predicts
    p_j = (LN(v_j) W_G1) ⊙ W_G2,j + B_G2,j, and R_ij = softmax_j(ln σ(W_S,ij u_i·p_j + B_S,ij)).

    Args:
        poses: The input capsules u.
        weights: The symbols above.
        activations: Not used: the gate f takes their place.
        iterations: How many times the output is computed.
        normalize: Return LN(v_j). All lengths are then about √e and cannot be class scores.
    """
    _check(poses, weights, activations, iterations)

    def route(poses: Array) -> RoutingOutput:
        return _route(poses.mT, weights, iterations, normalize)

    size = poses.shape[-2] * max(weights.vote_scale.shape)
    return in_chunks(route, (poses,), poses.shape[:-2], size)


def heinsen_map_routing(
    poses: Float[Array, "batch height width types in_dim"],
    weights: HeinsenWeights,
    window: Window,
    *,
    iterations: int = 2,
    normalize: bool = True,
) -> RoutingOutput:
    """`heinsen_routing` in every window of a map, gathered for a few examples at a time."""
    windows = jax.eval_shape(window.gather, poses)
    _check(windows, weights, None, iterations)

    def route(poses: Array) -> RoutingOutput:
        columns = jnp.concatenate(window.cells(poses.mT), axis=-1)
        out = _route(jax.lax.collapse(columns, 0, 3), weights, iterations, normalize)
        return jax.tree.map(lambda x: x.reshape(*columns.shape[:3], *x.shape[1:]), out)

    size = math.prod(windows.shape[1:4]) * max(weights.vote_scale.shape)
    return in_chunks(route, (poses,), poses.shape[:1], size)


def _check(
    poses: Array, weights: HeinsenWeights, activations: Array | None, iterations: int
) -> None:
    check_weights(weights, HeinsenWeights)
    named = zip(weights._fields, zip(weights, _AXES, strict=True), strict=True)
    check_shapes(poses, activations, **dict(named))
    check_iterations(iterations)


def _route(
    poses: Float[Array, "batch in_dim inputs"],
    weights: HeinsenWeights,
    iterations: int,
    normalize: bool,
) -> RoutingOutput:
    """The rounds. Inputs are the last axis throughout, since it is the longest."""
    (batch, _, inputs), dtype, outputs = poses.shape, poses.dtype, len(weights.vote_scale)
    shrink = jnp.asarray(inputs, wide_type(dtype)) ** -0.5
    gate = jax.nn.sigmoid(shrink * jnp.sum(widen(poses) * weights.gate.T, 1) + weights.gate_bias)
    gated = poses * gate[:, None]

    def beta(bias: Array, slope: Array | None) -> Array:
        bias = jnp.broadcast_to(bias.T, (outputs, inputs))
        return bias if slope is None else bias + product("dj,bdi->bji", slope, poses, dtype)

    use, ignore = beta(weights.use, weights.use_slope), beta(weights.ignore, weights.ignore_slope)

    def combine(couplings: Array | float) -> Array:
        credit = (use + ignore) * couplings - ignore  # φ/f
        if credit.ndim == 2:
            # In the first round all examples share it, which makes these plain matrix products.
            mixed = product("bdi,ji->bdj", gated, credit, dtype).mT
            total = product("bi,ji->bj", gate, credit, dtype)
        else:
            mixed = product("bji,bdi->bjd", credit, gated, dtype)
            total = jnp.sum(credit * gate[:, None], axis=-1)
        out = product(
            "bjd,de->bje", shrink * mixed * weights.vote_scale, weights.vote_matrix, dtype
        )
        return out + total[..., None] * weights.vote_bias

    def couple(out: Array) -> Array:
        predicted = product("bje,ed->bjd", _layer_norm(out), weights.prediction_matrix, dtype)
        predicted = predicted * weights.prediction_scale + weights.prediction_bias
        scores = product("bjd,bdi->bji", predicted, poses, dtype)
        return _share_sigmoids(scores * weights.score_scale.T + weights.score_bias.T)

    out = combine(1 / outputs)
    couplings = jnp.full((batch, outputs, inputs), 1 / outputs, out.dtype)
    if iterations > 1:
        couplings = couple(jax.lax.fori_loop(2, iterations, lambda _, v: combine(couple(v)), out))
        out = combine(couplings)
    if normalize:
        out = _layer_norm(out)
    return RoutingOutput(out, length(out), couplings.mT)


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


def _layer_norm(vectors: Array) -> Array:
    if vectors.shape[-1] == 1:
        return vectors
    centred = vectors - vectors.mean(axis=-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.mean(centred**2, axis=-1, keepdims=True) + 1e-5)
