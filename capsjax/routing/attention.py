"""Self-attention routing, from Efficient-CapsNet (Mazzia, Salvetti and Chiaberge, 2021)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.routing.contract import RoutingOutput, check_shapes, check_weights
from capsjax.routing.numerics import length, summed_votes
from capsjax.routing.squashing import exp_squash
from capsjax.routing.votes import agreements, vote_deviation, weighted_votes


class AttentionWeights(NamedTuple):
    """The weights of `attention_routing`."""

    transforms: Float[Array, "inputs in_dim outputs out_dim"]  # W
    priors: Float[Array, "inputs outputs"]  # B


def init_attention_weights(
    key: Array, inputs: int, in_dim: int, outputs: int, out_dim: int, *, scale: float | None = None
) -> AttentionWeights:
    """Zero priors, and normal transforms of deviation `scale`, by default one for these sizes."""
    scale = vote_deviation(inputs, outputs, out_dim) if scale is None else scale
    transforms = scale * jax.random.normal(key, (inputs, in_dim, outputs, out_dim), jnp.float32)
    return AttentionWeights(transforms, jnp.zeros((inputs, outputs), jnp.float32))


def attention_routing(
    poses: Float[Array, "*batch inputs in_dim"],
    weights: AttentionWeights,
    *,
    activations: Float[Array, "*batch inputs"] | None = None,
) -> RoutingOutput:
    """Couples each vote û_ij = W_ij u_i by how well it agrees with all votes for that output.

    c_ij = softmax_j(û_ij·Σ_k û_kj/√e) + B_ij and v_j = exp_squash(Σ_i c_ij û_ij). The prior B is
    added after the softmax, so an input's couplings sum to 1 + Σ_j B_ij. `activations` are not
    used: a pose's length is its activation.
    """
    check_weights(weights, AttentionWeights)
    check_shapes(
        poses,
        activations,
        transforms=(weights.transforms, "inputs in_dim outputs out_dim"),
        priors=(weights.priors, "inputs outputs"),
    )
    transforms = weights.transforms
    total = summed_votes(poses, transforms) / math.sqrt(transforms.shape[-1])
    couplings = jax.nn.softmax(agreements(poses, transforms, total), axis=-1) + weights.priors
    out = exp_squash(weighted_votes(poses, transforms, couplings), eps=1e-20)
    return RoutingOutput(out, length(out), couplings)
