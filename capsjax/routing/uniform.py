"""Uniform routing: the control that shows what routing adds."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.routing.contract import (
    RoutingOutput,
    RoutingPath,
    check_path,
    check_squash,
    check_votes,
)
from capsjax.routing.masks import Mask, check_mask, kept
from capsjax.routing.numerics import length
from capsjax.routing.squashing import Squash, squash
from capsjax.routing.votes import Transforms, summed_votes


def uniform_routing(
    poses: Float[Array, "*batch inputs in_dim"],
    weights: Transforms,
    *,
    activations: Float[Array, "*batch inputs"] | None = None,
    mask: Mask = None,
    squash: Squash = squash,
    path: RoutingPath = "auto",
) -> RoutingOutput:
    """v_j = squash(Σ_i W_ij u_i / n), which is dynamic routing's first iteration.

    `activations` are not used: a pose's length is its activation. `mask` names the inputs to keep.
    The equation is one matrix product as it stands, so every `path` is the same.
    """
    check_votes(poses, weights, activations)
    check_squash(squash)
    check_path(path)
    mask, outputs = check_mask(poses, mask), weights.shape[-2]
    out = squash(summed_votes(kept(poses, mask), weights) / outputs)
    couplings = jnp.full((*poses.shape[:-1], outputs), 1 / outputs, out.dtype)
    return RoutingOutput(out, length(out), kept(couplings, mask))
