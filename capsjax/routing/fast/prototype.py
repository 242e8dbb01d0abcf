"""Prototype routing that never forms the projections, and routes each cell of a map only once.

An input's couplings do not depend on the window that it is in, so a window adds up its cells' sums.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax.fusion import materialized
from capsjax.routing.fast.platforms import by_platform, suits_tiles
from capsjax.routing.fast.prototype_cells import cell_sums
from capsjax.routing.masks import Mask, kept
from capsjax.routing.numerics import divide, product, wide_type, widen
from capsjax.routing.weights import PrototypeWeights
from capsjax.routing.windows import Window


def route(
    poses: Array,
    activations: Array,
    mask: Mask,
    weights: PrototypeWeights,
    activation: str,
    window: Window | None,
) -> tuple[Array, Array, Array]:
    """The output poses, the activations and the couplings."""
    dtype, leading, (inputs, in_dim) = poses.dtype, poses.shape[:-2], poses.shape[-2:]
    # XLA's CPU sums are faster over few axes, so the leading ones are merged meanwhile.
    batch = math.prod(leading)
    activations = activations.reshape(batch, inputs, 1)
    poses = poses.reshape(batch, inputs, in_dim)

    def complete(sums: Array) -> Array:
        sums = sums.reshape((*leading, *sums.shape[1:]))
        if window is None:
            return sums
        # jaxlib 0.12.1 crashes on a CPU if it fuses the cells' padded gradients into a sum.
        first, *others = window.cells(materialized(sums) if max(window.sides) > 1 else sums)
        return sum(others, first)

    def mean(sums: Array) -> Array:
        return divide(complete(sums), complete(activations.sum(1)))

    def after_projection(matrix: Array) -> tuple[Array, Array]:
        wide = wide_type(dtype)
        both = product("de,ef->df", weights.projection, matrix, wide)
        return both, product("e,ef->f", weights.projection_bias, matrix, wide)

    # All that reads p is linear, so the projection joins those weights and p is never formed.
    to_logits, logit_bias = after_projection(weights.prototypes.T)
    to_values, value_bias = after_projection(weights.output)
    rows = jax.lax.collapse(poses, 0, 2)

    def affinities() -> Array:
        return product("rd,dj->rj", rows, to_logits, dtype) + logit_bias

    def sums(on_cpu: bool) -> tuple[Array, Array]:
        if on_cpu:
            affines = (to_logits, logit_bias), (to_values, value_bias)
            return cell_sums(widen(poses), activations, *affines)
        logits = affinities()
        # The softmax's divisor belongs to an input, so its value can carry it for every c_ij.
        powers = jnp.exp(logits - jax.lax.stop_gradient(logits.max(1, keepdims=True)))
        values = product("rd,df->rf", rows, to_values, dtype) + value_bias
        values = values * (1 / powers.sum(1, keepdims=True))
        sigmoids, powers, values = (
            x.reshape(batch, inputs, x.shape[1]) for x in (jax.nn.sigmoid(logits), powers, values)
        )
        values = values if mask is None else kept(values, mask.reshape(batch, inputs))
        return product("bij,bif->bjf", powers, values, dtype), jnp.sum(activations * sigmoids, 1)

    is_usual = mask is None and activation == "mean"
    by_cell = is_usual and suits_tiles(poses, weights.prototypes.size)
    out, scores = by_platform(sums, cpu=by_cell, default=False)
    out = complete(out) + weights.output_bias
    if activation == "mean":
        scores = mean(scores)
    else:
        # The logits are linear in u, so their mean needs only the mean of u.
        biases = mean(activations.sum(1)) * logit_bias  # 0 if no input is active
        centre = mean(jnp.sum(activations * poses, 1))
        scores = jax.nn.softmax(product("...d,dj->...j", centre, to_logits, dtype) + biases)
    logits = affinities().reshape(*leading, inputs, len(logit_bias))
    return out, scores, jax.nn.softmax(logits if window is None else window.gather(logits))
