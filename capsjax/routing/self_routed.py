"""Self-routing (Hahn, Pyeon and Kim, 2019)."""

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
from capsjax.routing.fast import self_routed as fast
from capsjax.routing.masks import Mask, check_mask, kept
from capsjax.routing.numerics import (
    activations_or_ones,
    divide,
    product,
    uniform,
)
from capsjax.routing.votes import all_votes


class SelfWeights(NamedTuple):
    """The weights of `self_routing`. A class layer has no transforms."""

    transforms: Float[Array, "inputs in_dim outputs out_dim"] | None  # W
    router: Float[Array, "inputs in_dim outputs"]  # W_route
    router_bias: Float[Array, "inputs outputs"]  # b_route


def init_self_weights(
    key: Array, inputs: int, in_dim: int, outputs: int, out_dim: int | None
) -> SelfWeights:
    """The authors' initial weights, with a router of zeros. `out_dim=None` omits the transforms."""
    transforms = None
    if out_dim is not None:
        bound = math.sqrt(6 / (outputs * out_dim * in_dim))
        transforms = uniform(key, (inputs, in_dim, outputs, out_dim), bound)
    router = jnp.zeros((inputs, in_dim, outputs), jnp.float32)
    return SelfWeights(transforms, router, jnp.zeros((inputs, outputs), jnp.float32))


def self_routing(
    poses: Float[Array, "*batch inputs in_dim"],
    weights: SelfWeights,
    *,
    activations: Float[Array, "*batch inputs"] | None = None,
    mask: Mask = None,
    path: RoutingPath = "auto",
) -> RoutingOutput:
    """Lets each input choose its outputs alone: c_ij = softmax_j(W_route,ij·u_i + b_route,ij).

    The activations a′_j = Σ_i a_i c_ij / Σ_i a_i sum to 1. The poses are the means of the votes
    W_ij u_i under the weights a_i c_ij, or `None` without transforms. Where no input is active,
    both are 0.

    Args:
        poses: The input capsules u.
        weights: W and the router.
        activations: The inputs' a, by default all 1.
        mask: The inputs to keep, by default all.
        path: "plain" for the equations in stock JAX, or "auto" for a faster form of them.
    """
    check_weights(weights, SelfWeights)
    check_shapes(
        poses,
        activations,
        transforms=(weights.transforms, "inputs in_dim outputs out_dim"),
        router=(weights.router, "inputs in_dim outputs"),
        router_bias=(weights.router_bias, "inputs outputs"),
    )
    mask = check_mask(poses, mask)
    poses, activations = kept(poses, mask), kept(activations_or_ones(poses, activations), mask)
    route = _equations if check_path(path) == "plain" else fast.route
    out = route(poses, activations, *weights)
    return out._replace(couplings=kept(out.couplings, mask))


def _equations(
    poses: Array, activations: Array, transforms: Array | None, router: Array, router_bias: Array
) -> RoutingOutput:
    logits = product("...id,idj->...ij", poses, router, poses.dtype) + router_bias
    couplings = jax.nn.softmax(logits, axis=-1)
    shares = activations[..., None] * couplings
    mass = shares.sum(axis=-2)
    scores = divide(mass, activations.sum(axis=-1, keepdims=True))
    if transforms is None:
        return RoutingOutput(None, scores, couplings)
    total = jnp.sum(shares[..., None] * all_votes(poses, transforms), axis=-3)
    return RoutingOutput(divide(total, mass[..., None]), scores, couplings)
