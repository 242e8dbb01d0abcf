"""Prototype routing, from ProtoCaps (Everett, Zhong and Leontidis, 2023)."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.errors import unknown
from capsjax.routing.contract import (
    RoutingOutput,
    RoutingPath,
    check_path,
    check_shapes,
    check_weights,
)
from capsjax.routing.fast import prototype as fast
from capsjax.routing.masks import Mask, check_mask, gather_mask, kept
from capsjax.routing.numerics import (
    activations_or_ones,
    divide,
    product,
)
from capsjax.routing.weights import PrototypeWeights
from capsjax.routing.windows import Window

ACTIVATIONS = ("mean", "softmax")
Activation = Literal["mean", "softmax"]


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
    mask: Mask = None,
    activation: Activation = "mean",
    residual: bool = True,
    path: RoutingPath = "auto",
) -> RoutingOutput:
    """Routes each input, in one pass and without votes, to the prototypes that it resembles.

    p_i = MLP_proj(u_i), b_ij = p_i·q_j, c_ij = softmax_j(b_ij) and v_j = MLP_out(Σ_i c_ij p_i).

    Args:
        poses: The input capsules u.
        weights: The prototypes q and the two affine layers.
        activations: The inputs' a, by default all 1. They weigh the output activations only.
        mask: The inputs to keep, by default all.
        activation: How the b_ij become one activation an output, which the paper leaves open.
            "mean" is Σ_i a_i σ(b_ij)/Σ_i a_i, and "softmax" is softmax_j(Σ_i a_i b_ij/Σ_i a_i).
        residual: Add u_j to v_j, if the input and the output have the same shape.
        path: "plain" for the equations in stock JAX, or "auto" for a faster form of them.
    """
    out, scores, couplings = _route(poses, weights, activations, mask, activation, path, None)
    if residual and out.shape == poses.shape:
        out = out + kept(poses, check_mask(poses, mask))
    return RoutingOutput(out, scores, couplings)


def prototype_map_routing(
    poses: Float[Array, "batch height width types in_dim"],
    weights: PrototypeWeights,
    window: Window,
    *,
    activations: Float[Array, "batch height width types"] | None = None,
    mask: Mask = None,
    activation: Activation = "mean",
    residual: bool = True,
    path: RoutingPath = "auto",
) -> RoutingOutput:
    """`prototype_routing` in every window of a map, with the centre cell as the residual.

    The padding has p = 0 and a = 0.
    """
    out, scores, couplings = _route(poses, weights, activations, mask, activation, path, window)
    centre = window.cells(kept(poses, mask))[window.centre]
    if residual and out.shape == centre.shape:
        out = out + centre
    return RoutingOutput(out, scores, couplings)


def _route(
    poses: Array,
    weights: PrototypeWeights,
    activations: Array | None,
    mask: Mask,
    activation: Activation,
    path: RoutingPath,
    window: Window | None,
) -> tuple[Array, Array, Array]:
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
    mask = check_mask(poses, mask)
    poses, activations = kept(poses, mask), kept(activations_or_ones(poses, activations), mask)
    route = _equations if check_path(path) == "plain" else fast.route
    out, scores, couplings = route(poses, activations, mask, weights, activation, window)
    return out, scores, kept(couplings, mask if window is None else gather_mask(window, mask))


def _equations(
    poses: Array,
    activations: Array,
    mask: Mask,
    weights: PrototypeWeights,
    activation: str,
    window: Window | None,
) -> tuple[Array, Array, Array]:
    dtype = poses.dtype
    projected = product("...d,de->...e", poses, weights.projection, dtype) + weights.projection_bias
    projected = kept(projected, mask)
    if window is not None:
        projected, activations = window.gather(projected), window.gather(activations)

    logits = product("...ie,je->...ij", projected, weights.prototypes, dtype)
    couplings = jax.nn.softmax(logits, axis=-1)
    sums = product("...ij,...ie->...je", couplings, projected, dtype)
    out = product("...e,ef->...f", sums, weights.output, dtype) + weights.output_bias

    def mean(values: Array) -> Array:
        total = jnp.sum(activations[..., None] * values, axis=-2)
        return divide(total, activations.sum(axis=-1, keepdims=True))

    scores = mean(jax.nn.sigmoid(logits)) if activation == "mean" else jax.nn.softmax(mean(logits))
    return out, scores, couplings
