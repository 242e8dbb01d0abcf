"""Self-routing, a group of inputs at a time."""

import math

import jax
from jaxtyping import Array

from capsjax.routing.contract import RoutingOutput
from capsjax.routing.fast.groups import (
    batch_first,
    batch_last,
    over_inputs,
    poses_batch_last,
    transform,
)
from capsjax.routing.numerics import divide


def route(
    poses: Array, activations: Array, transforms: Array | None, router: Array, router_bias: Array
) -> RoutingOutput:
    def step(
        pose: Array, activation: Array, transforms: Array | None, router: Array, bias: Array
    ) -> tuple[tuple[Array, Array | None], Array]:
        couplings = jax.nn.softmax(transform(router, pose) + bias[:, None], axis=0)
        shares = couplings * activation
        weighted = None if transforms is None else shares[:, None] * transform(transforms, pose)
        return (shares, weighted), couplings

    leading, largest = poses.shape[:-2], router if transforms is None else transforms
    inputs = (poses_batch_last(poses, leading), batch_last(activations, leading))
    arrays = (*inputs, transforms, router, router_bias)
    (mass, total), couplings = over_inputs(step, arrays, math.prod(largest.shape[2:]))
    out = None if total is None else batch_first(divide(total, mass[:, None]), leading)
    scores = divide(batch_first(mass, leading), activations.sum(axis=-1, keepdims=True))
    return RoutingOutput(out, scores, batch_first(couplings, leading))
