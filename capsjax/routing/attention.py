"""Self-attention routing, from Efficient-CapsNet (Mazzia, Salvetti and Chiaberge, 2021)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.routing.contract import (
    RoutingOutput,
    RoutingPath,
    check_path,
    check_shapes,
    check_weights,
)
from capsjax.routing.fast import attention as fast
from capsjax.routing.masks import Mask, check_mask, kept
from capsjax.routing.numerics import length
from capsjax.routing.squashing import exp_squash
from capsjax.routing.votes import all_votes, init_vote_weights


class AttentionWeights(NamedTuple):
    """The weights of `attention_routing`."""

    transforms: Float[Array, "inputs in_dim outputs out_dim"]  # W
    priors: Float[Array, "inputs outputs"]  # B


def init_attention_weights(
    key: Array, inputs: int, in_dim: int, outputs: int, out_dim: int, *, scale: float | None = None
) -> AttentionWeights:
    """Zero priors, and normal transforms of deviation `scale`, by default one for these sizes."""
    transforms = init_vote_weights(key, inputs, in_dim, outputs, out_dim, scale=scale)
    return AttentionWeights(transforms, jnp.zeros((inputs, outputs), jnp.float32))


def attention_routing(
    poses: Float[Array, "*batch inputs in_dim"],
    weights: AttentionWeights,
    *,
    activations: Float[Array, "*batch inputs"] | None = None,
    mask: Mask = None,
    path: RoutingPath = "auto",
) -> RoutingOutput:
    """Couples each vote û_ij = W_ij u_i by how well it agrees with all votes for that output.

    c_ij = softmax_j(û_ij·Σ_k û_kj/√e) + B_ij and v_j = exp_squash(Σ_i c_ij û_ij). The prior B is
    added after the softmax, so an input's couplings sum to 1 + Σ_j B_ij.

    Args:
        poses: The input capsules u.
        weights: W and B.
        activations: Not used: a pose's length is its activation.
        mask: The inputs to keep, by default all.
        path: "plain" for the equations in stock JAX, or "auto" for a faster form of them.
    """
    check_weights(weights, AttentionWeights)
    check_shapes(
        poses,
        activations,
        transforms=(weights.transforms, "inputs in_dim outputs out_dim"),
        priors=(weights.priors, "inputs outputs"),
    )
    mask = check_mask(poses, mask)
    route = _equations if check_path(path) == "plain" else fast.route
    sums, couplings = route(kept(poses, mask), *weights)
    out = exp_squash(sums, eps=1e-20)
    return RoutingOutput(out, length(out), kept(couplings, mask))


def _equations(poses: Array, transforms: Array, priors: Array) -> tuple[Array, Array]:
    votes = all_votes(poses, transforms)
    scores = jnp.sum(votes * votes.sum(axis=-3, keepdims=True), axis=-1)
    couplings = jax.nn.softmax(scores / math.sqrt(votes.shape[-1]), axis=-1) + priors
    return jnp.sum(couplings[..., None] * votes, axis=-3), couplings
