"""Self-routing (Hahn, Pyeon and Kim, 2019)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.routing.contract import RoutingOutput, check_shapes, check_weights
from capsjax.routing.numerics import activations_or_ones, divide, uniform
from capsjax.routing.votes import batch_first, batch_last, over_inputs, transform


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
) -> RoutingOutput:
    """Lets each input choose its outputs alone: c_ij = softmax_j(W_route,ij·u_i + b_route,ij).

    The activations a′_j = Σ_i a_i c_ij / Σ_i a_i sum to 1. The poses are the means of the votes
    W_ij u_i under the weights a_i c_ij, or `None` without transforms. Where no input is active,
    both are 0. Inputs without `activations` are all fully active.
    """
    check_weights(weights, SelfWeights)
    check_shapes(
        poses,
        activations,
        transforms=(weights.transforms, "inputs in_dim outputs out_dim"),
        router=(weights.router, "inputs in_dim outputs"),
        router_bias=(weights.router_bias, "inputs outputs"),
    )
    leading, activations = poses.shape[:-2], activations_or_ones(poses, activations)

    def step(
        pose: Array, activation: Array, transforms: Array | None, router: Array, bias: Array
    ) -> tuple[tuple[Array, Array | None], Array]:
        couplings = jax.nn.softmax(transform(router, pose) + bias[:, None], axis=0)
        shares = couplings * activation
        weighted = None if transforms is None else shares[:, None] * transform(transforms, pose)
        return (shares, weighted), couplings

    largest = weights.router if weights.transforms is None else weights.transforms
    arrays = (batch_last(poses, leading), batch_last(activations, leading), *weights)
    (mass, total), couplings = over_inputs(step, arrays, math.prod(largest.shape[2:]))
    out = None if total is None else batch_first(divide(total, mass[:, None]), leading)
    scores = divide(batch_first(mass, leading), activations.sum(axis=-1, keepdims=True))
    return RoutingOutput(out, scores, batch_first(couplings, leading))
