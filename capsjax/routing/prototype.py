"""Prototype routing, from ProtoCaps (Everett, Zhong and Leontidis, 2023)."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.errors import unknown
from capsjax.routing.contract import RoutingOutput, check_shapes, check_weights
from capsjax.routing.numerics import activations_or_ones, divide, product, wide_type
from capsjax.routing.windows import Window

ACTIVATIONS = ("mean", "softmax")
Activation = Literal["mean", "softmax"]


class PrototypeWeights(NamedTuple):
    """The weights of `prototype_routing`. None of them depends on the number of inputs."""

    projection: Float[Array, "in_dim out_dim"]  # MLP_proj
    projection_bias: Float[Array, "out_dim"]
    prototypes: Float[Array, "outputs out_dim"]  # Q
    output: Float[Array, "out_dim out_dim"]  # MLP_out
    output_bias: Float[Array, "out_dim"]


def init_prototype_weights(
    key: Array, inputs: int, in_dim: int, outputs: int, out_dim: int
) -> PrototypeWeights:
    """Standard normal prototypes, between two layers that keep the poses' size."""
    keys = jax.random.split(key, 3)
    # An output sums about inputs/outputs projections, and nothing divides that sum.
    shrink = min(1, outputs / inputs) / math.sqrt(out_dim)
    return PrototypeWeights(
        projection=jax.random.normal(keys[0], (in_dim, out_dim), jnp.float32) / math.sqrt(in_dim),
        projection_bias=jnp.zeros(out_dim, jnp.float32),
        prototypes=jax.random.normal(keys[1], (outputs, out_dim), jnp.float32),
        output=jax.random.normal(keys[2], (out_dim, out_dim), jnp.float32) * shrink,
        output_bias=jnp.zeros(out_dim, jnp.float32),
    )


def prototype_routing(
    poses: Float[Array, "*batch inputs in_dim"],
    weights: PrototypeWeights,
    *,
    activations: Float[Array, "*batch inputs"] | None = None,
    activation: Activation = "mean",
    residual: bool = True,
) -> RoutingOutput:
    """Routes each input, in one pass and without votes, to the prototypes that it resembles.

    p_i = MLP_proj(u_i), b_ij = p_i·q_j, c_ij = softmax_j(b_ij) and v_j = MLP_out(Σ_i c_ij p_i).

    Args:
        poses: The input capsules u.
        weights: The prototypes q and the two affine layers.
        activations: The inputs' a, by default all 1. They weigh the output activations only.
        activation: How the b_ij become one activation an output, which the paper leaves open.
            "mean" is Σ_i a_i σ(b_ij)/Σ_i a_i, and "softmax" is softmax_j(Σ_i a_i b_ij/Σ_i a_i).
        residual: Add u_j to v_j, if the input and the output have the same shape.
    """
    out, scores, logits = _route(poses, weights, activations, activation, lambda sums: sums)
    if residual and out.shape == poses.shape:
        out = out + poses
    return RoutingOutput(out, scores, jax.nn.softmax(logits, axis=-1))


def prototype_map_routing(
    poses: Float[Array, "batch height width types in_dim"],
    weights: PrototypeWeights,
    window: Window,
    *,
    activations: Float[Array, "batch height width types"] | None = None,
    activation: Activation = "mean",
    residual: bool = True,
) -> RoutingOutput:
    """`prototype_routing` in every window of a map, with the centre cell as the residual.

    An input's couplings do not depend on the window that it is in. So each cell is routed once,
    and a window adds up its cells' sums. The padding has p = 0 and a = 0.
    """

    def pool(sums: Array) -> Array:
        first, *others = window.cells(sums)
        return sum(others, first)

    out, scores, logits = _route(poses, weights, activations, activation, pool)
    centre = window.cells(poses)[window.size // 2 * (window.size + 1)]
    if residual and out.shape == centre.shape:
        out = out + centre
    return RoutingOutput(out, scores, jax.nn.softmax(window.gather(logits), axis=-1))


def _route(
    poses: Array,
    weights: PrototypeWeights,
    activations: Array | None,
    activation: Activation,
    pool: Callable[[Array], Array],
) -> tuple[Array, Array, Array]:
    """The poses, activations and logits b. `pool` completes each sum over the inputs."""
    check_weights(weights, PrototypeWeights)
    check_shapes(
        poses,
        activations,
        projection=(weights.projection, "in_dim out_dim"),
        projection_bias=(weights.projection_bias, "out_dim"),
        prototypes=(weights.prototypes, "outputs out_dim"),
        output=(weights.output, "out_dim out_dim"),
        output_bias=(weights.output_bias, "out_dim"),
    )
    if activation not in ACTIVATIONS:
        raise unknown("activation", activation, ACTIVATIONS)
    dtype, leading, (inputs, in_dim) = poses.dtype, poses.shape[:-2], poses.shape[-2:]
    # XLA's CPU sums are faster over few axes, so the leading ones are merged meanwhile.
    batch = math.prod(leading)
    activations = activations_or_ones(poses, activations).reshape(batch, inputs, 1)
    poses = poses.reshape(batch, inputs, in_dim)

    def complete(sums: Array) -> Array:
        return pool(sums.reshape((*leading, *sums.shape[1:])))

    def mean(values: Array) -> Array:
        return divide(complete(jnp.sum(activations * values, 1)), complete(activations.sum(1)))

    def after_projection(matrix: Array) -> tuple[Array, Array]:
        wide = wide_type(dtype)
        both = product("de,ef->df", weights.projection, matrix, wide)
        return both, product("e,ef->f", weights.projection_bias, matrix, wide)

    # All that reads p is linear, so the projection joins those weights and p is never formed.
    to_logits, logit_bias = after_projection(weights.prototypes.T)
    to_values, value_bias = after_projection(weights.output)
    rows = jax.lax.collapse(poses, 0, 2)
    logits = product("rd,dj->rj", rows, to_logits, dtype) + logit_bias
    # The softmax's divisor belongs to an input, so its value can carry it in place of every c_ij.
    powers = jnp.exp(logits - jax.lax.stop_gradient(logits.max(1, keepdims=True)))
    values = product("rd,df->rf", rows, to_values, dtype) + value_bias
    values = values * (1 / powers.sum(1, keepdims=True))
    logits, powers, values = (
        x.reshape(batch, inputs, x.shape[1]) for x in (logits, powers, values)
    )
    out = complete(product("bij,bif->bjf", powers, values, dtype)) + weights.output_bias
    if activation == "mean":
        scores = mean(jax.nn.sigmoid(logits))
    else:
        # The logits are linear in u, so their mean needs only the mean of u.
        biases = mean(jnp.ones_like(activations)) * logit_bias  # 0 if no input is active
        scores = jax.nn.softmax(product("...d,dj->...j", mean(poses), to_logits, dtype) + biases)
    return out, scores, logits.reshape(*leading, *logits.shape[1:])
