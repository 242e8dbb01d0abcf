"""Efficient vector routing (Heinsen, 2022)."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.routing.contract import (
    RoutingOutput,
    RoutingPath,
    check_iterations,
    check_path,
    check_shapes,
    check_weights,
)
from capsjax.routing.fast import heinsen as fast
from capsjax.routing.masks import Mask, check_mask, count_kept, gather_mask, kept
from capsjax.routing.numerics import layer_norm, length, product, uniform
from capsjax.routing.weights import HeinsenWeights
from capsjax.routing.windows import Window


def init_heinsen_weights(
    key: Array, inputs: int | None, in_dim: int, outputs: int, out_dim: int
) -> HeinsenWeights:
    """The author's initial weights. `inputs=None` gives the form for any number of inputs."""
    keys = iter(jax.random.split(key, 10))
    rows, unit = inputs or 1, 1 / math.sqrt(in_dim)

    def normal(deviation: float, *shape: int) -> Array:
        return deviation * jax.random.normal(next(keys), shape, jnp.float32)

    use_slope = ignore_slope = None
    if inputs is None:
        shapes = ((size, outputs) for size in (1, 1, in_dim, in_dim))
        use, ignore, use_slope, ignore_slope = (uniform(next(keys), x, unit) for x in shapes)
    else:
        use, ignore = normal(1, inputs, outputs), normal(1, inputs, outputs)
    return HeinsenWeights(
        gate=normal(2 * unit, rows, in_dim),
        gate_bias=jnp.zeros(rows, jnp.float32),
        vote_scale=normal(1, outputs, in_dim),
        vote_matrix=normal(2 * unit, in_dim, out_dim),
        vote_bias=jnp.zeros((outputs, out_dim), jnp.float32),
        prediction_matrix=normal(1 / math.sqrt(out_dim), out_dim, in_dim),
        prediction_scale=normal(1, outputs, in_dim),
        prediction_bias=jnp.zeros((outputs, in_dim), jnp.float32),
        score_scale=normal(unit, rows, outputs),
        score_bias=jnp.zeros((rows, outputs), jnp.float32),
        use=use,
        ignore=ignore,
        use_slope=use_slope,
        ignore_slope=ignore_slope,
    )


def heinsen_routing(
    poses: Float[Array, "*batch inputs in_dim"],
    weights: HeinsenWeights,
    *,
    activations: Float[Array, "*batch inputs"] | None = None,
    mask: Mask = None,
    iterations: int = 2,
    normalize: bool = True,
    path: RoutingPath = "auto",
) -> RoutingOutput:
    """Gives each input to the outputs that predict it best, without forming votes.

    With ũ_i = u_i/√m, the gate f_i = σ(W_A,i·ũ_i + B_A,i) and R_ij = 1/n, each iteration computes
    the credit φ_ij = f_i·(β_use,ij R_ij − β_ign,ij (1 − R_ij)) and the output
    v_j = ((Σ_i φ_ij ũ_i) ⊙ W_F1,j) W_F2 + Σ_i φ_ij B_F2,j. Between iterations, each output predicts
    p_j = (LN(v_j) W_G1) ⊙ W_G2,j + B_G2,j, and R_ij = softmax_j(ln σ(W_S,ij u_i·p_j + B_S,ij)).

    Args:
        poses: The input capsules u.
        weights: The symbols above.
        activations: Not used: the gate f takes their place.
        mask: The inputs to keep, by default all. m counts only those.
        iterations: How many times the output is computed.
        normalize: Return LN(v_j). All lengths are then about √e and cannot be class scores.
        path: "plain" for the equations in stock JAX, or "auto" for a faster form of them.
    """
    _check(poses, weights, activations)
    mask = check_mask(poses, mask)
    route = _equations if check_path(path) == "plain" else fast.route
    out, couplings = route(kept(poses, mask), mask, weights, check_iterations(iterations), None)
    out = layer_norm(out) if normalize else out
    return RoutingOutput(out, length(out), kept(couplings, mask))


def heinsen_map_routing(
    poses: Float[Array, "batch height width types in_dim"],
    weights: HeinsenWeights,
    window: Window,
    *,
    mask: Mask = None,
    iterations: int = 2,
    normalize: bool = True,
    path: RoutingPath = "auto",
) -> RoutingOutput:
    """`heinsen_routing` in every window of a map."""
    _check(jax.eval_shape(window.gather, poses), weights, None)
    poses, mask = kept(poses, mask), gather_mask(window, mask)
    route = _equations if check_path(path) == "plain" else fast.route
    out, couplings = route(poses, mask, weights, iterations, window)
    out = layer_norm(out) if normalize else out
    return RoutingOutput(out, length(out), kept(couplings, mask))


def _equations(
    poses: Array, mask: Mask, weights: HeinsenWeights, iterations: int, window: Window | None
) -> tuple[Array, Array]:
    poses, dtype = poses if window is None else window.gather(poses), poses.dtype
    scaled = poses / jnp.sqrt(count_kept(poses, mask))[..., None]
    gate = kept(jax.nn.sigmoid(jnp.sum(scaled * weights.gate, axis=-1) + weights.gate_bias), mask)

    def beta(bias: Array, slope: Array | None) -> Array:
        return bias if slope is None else bias + product("...id,dj->...ij", poses, slope, dtype)

    use, ignore = beta(weights.use, weights.use_slope), beta(weights.ignore, weights.ignore_slope)

    def combine(couplings: Array) -> Array:
        credit = gate[..., None] * (use * couplings - ignore * (1 - couplings))
        mixed = product("...ij,...id->...jd", credit, scaled, dtype) * weights.vote_scale
        out = product("...jd,de->...je", mixed, weights.vote_matrix, dtype)
        return out + credit.sum(axis=-2)[..., None] * weights.vote_bias

    def couple(out: Array) -> Array:
        predicted = product("...je,ed->...jd", layer_norm(out), weights.prediction_matrix, dtype)
        predicted = predicted * weights.prediction_scale + weights.prediction_bias
        scores = product("...id,...jd->...ij", poses, predicted, dtype)
        scores = scores * weights.score_scale + weights.score_bias
        return jax.nn.softmax(jax.nn.log_sigmoid(scores), axis=-1)

    outputs = len(weights.vote_scale)
    first = jnp.repeat(jnp.full_like(gate, 1 / outputs)[..., None], outputs, -1)
    couplings = jax.lax.fori_loop(1, iterations, lambda _, each: couple(combine(each)), first)
    return combine(couplings), couplings


def _check(poses: Array, weights: HeinsenWeights, activations: Array | None) -> None:
    check_weights(weights, HeinsenWeights)
    check_shapes(
        poses,
        activations,
        gate=(weights.gate, "#inputs in_dim"),
        gate_bias=(weights.gate_bias, "#inputs"),
        vote_scale=(weights.vote_scale, "outputs in_dim"),
        vote_matrix=(weights.vote_matrix, "in_dim out_dim"),
        vote_bias=(weights.vote_bias, "outputs out_dim"),
        prediction_matrix=(weights.prediction_matrix, "out_dim in_dim"),
        prediction_scale=(weights.prediction_scale, "outputs in_dim"),
        prediction_bias=(weights.prediction_bias, "outputs in_dim"),
        score_scale=(weights.score_scale, "#inputs outputs"),
        score_bias=(weights.score_bias, "#inputs outputs"),
        use=(weights.use, "#inputs outputs"),
        ignore=(weights.ignore, "#inputs outputs"),
        use_slope=(weights.use_slope, "in_dim outputs"),
        ignore_slope=(weights.ignore_slope, "in_dim outputs"),
    )
