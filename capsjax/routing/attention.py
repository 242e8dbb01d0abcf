"""Self-attention routing, from Efficient-CapsNet (Mazzia, Salvetti and Chiaberge, 2021)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.routing.contract import RoutingOutput, check_shapes, check_weights
from capsjax.routing.numerics import length, summed_votes
from capsjax.routing.squashing import exp_squash
from capsjax.routing.votes import batch_first, batch_last, over_inputs, transform, vote_deviation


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
    leading, (outputs, out_dim) = poses.shape[:-2], weights.transforms.shape[2:]
    keys = batch_last(summed_votes(poses, weights.transforms), leading) / math.sqrt(out_dim)

    def step(pose: Array, transforms: Array, priors: Array) -> tuple[Array, Array]:
        votes = transform(transforms, pose)
        couplings = jax.nn.softmax(jnp.sum(votes * keys, axis=1), axis=0) + priors[:, None]
        return couplings[:, None] * votes, couplings

    total, couplings = over_inputs(step, (batch_last(poses, leading), *weights), outputs * out_dim)
    out = exp_squash(batch_first(total, leading), eps=1e-20)
    return RoutingOutput(out, length(out), batch_first(couplings, leading))
