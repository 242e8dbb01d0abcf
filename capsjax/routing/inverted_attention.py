"""Inverted dot-product attention routing (Tsai, Srivastava, Goh and Salakhutdinov, 2020)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.routing.contract import (
    RoutingOutput,
    RoutingPath,
    check_iterations,
    check_shapes,
    check_weights,
    takes_plain_path,
    with_leading_axes,
)
from capsjax.routing.fast import inverted_attention as fast
from capsjax.routing.masks import Mask, check_mask, kept
from capsjax.routing.mixtures import check_matrices, matrix_side, matrix_votes
from capsjax.routing.numerics import layer_norm, length, widen


class InvertedAttentionWeights(NamedTuple):
    """The weights of `inverted_attention_routing`, whose poses are flat side × side matrices."""

    transforms: Float[Array, "inputs side outputs side"]  # W: the vote is M_i @ W[i, :, j, :]
    scale: Float[Array, " dim"]  # of the layer normalisation
    shift: Float[Array, " dim"]


def init_inverted_attention_weights(
    key: Array, inputs: int, in_dim: int, outputs: int, out_dim: int, *, scale: float | None = None
) -> InvertedAttentionWeights:
    """Normal transforms of deviation `scale`, by default the authors' √(n/(side·m))."""
    side = matrix_side(in_dim, out_dim)
    scale = math.sqrt(outputs / (side * inputs)) if scale is None else scale
    transforms = scale * jax.random.normal(key, (inputs, side, outputs, side), jnp.float32)
    ones = jnp.ones(out_dim, jnp.float32)
    return InvertedAttentionWeights(transforms, ones, jnp.zeros_like(ones))


def inverted_attention_routing(
    poses: Float[Array, "*batch inputs dim"],
    weights: InvertedAttentionWeights,
    *,
    activations: Float[Array, "*batch inputs"] | None = None,
    mask: Mask = None,
    iterations: int = 2,
    outputs: Float[Array, "*batch outputs dim"] | None = None,
    path: RoutingPath = "auto",
) -> RoutingOutput:
    """The outputs compete for each input's attention, by how well its vote û_ij = M_i W_ij agrees.

    c_ij = softmax_j(û_ij·v_j/√e), and then v_j = LayerNorm(Σ_i c_ij û_ij). The first c is 1/n.

    Args:
        poses: The matrices M, flattened row by row.
        weights: W, and the normalisation's scale and shift.
        activations: Not used. Those returned are the poses' lengths, which hardly vary.
        mask: The inputs to keep, by default all.
        iterations: How many times the output is computed.
        outputs: The v of an earlier iteration, from which the first c is then computed.
        path: "plain" for the equations in stock JAX, or "auto" for a faster form of them.
    """
    check_weights(weights, InvertedAttentionWeights)
    check_shapes(
        poses,
        activations,
        transforms=(weights.transforms, "inputs side outputs side"),
        scale=(weights.scale, "in_dim"),
        shift=(weights.shift, "in_dim"),
    )
    check_matrices(poses, weights.transforms)
    mask, count = check_mask(poses, mask), weights.transforms.shape[2]
    poses = kept(poses, mask)
    summed = _equations if takes_plain_path(path, poses) else fast.summed

    def iterate(outputs: Array | None) -> tuple[Array, Array]:
        sums, couplings = summed(poses, weights.transforms, outputs)
        scale, shift = (jnp.broadcast_to(x, sums.shape) for x in (weights.scale, weights.shift))
        return (layer_norm(sums) * scale + shift).astype(sums.dtype), couplings

    if outputs is not None:
        sizes = {"outputs": count, "dim": poses.shape[-1]}
        outputs = with_leading_axes("outputs", widen(outputs), poses.shape[:-2], **sizes)
    out, couplings = iterate(outputs)
    if check_iterations(iterations) > 1:
        state = (out, couplings)
        out, couplings = jax.lax.fori_loop(1, iterations, lambda _, x: iterate(x[0]), state)
    return RoutingOutput(out, length(out), kept(couplings, mask))


def _equations(poses: Array, transforms: Array, outputs: Array | None) -> tuple[Array, Array]:
    votes = matrix_votes(poses, transforms)
    outputs = jnp.zeros_like(votes[..., 0, :, :]) if outputs is None else outputs
    agreements = jnp.sum(votes * outputs[..., None, :, :], axis=-1)
    couplings = jax.nn.softmax(agreements / math.sqrt(votes.shape[-1]), axis=-1)
    return jnp.sum(couplings[..., None] * votes, axis=-3), couplings
