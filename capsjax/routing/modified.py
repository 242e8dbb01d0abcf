"""Modified dynamic routing (Hollósi, Ballagi and Pozna, 2023)."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.errors import unknown
from capsjax.routing.contract import (
    RoutingOutput,
    RoutingPath,
    check_iterations,
    check_path,
    check_squash,
    check_votes,
)
from capsjax.routing.fast import modified as fast
from capsjax.routing.masks import Mask, check_mask, kept
from capsjax.routing.numerics import length, product
from capsjax.routing.squashing import Squash, exp_squash
from capsjax.routing.votes import Transforms, all_votes

READINGS: dict[str, Callable[[Array], Array]] = {"norm": length, "sum": partial(jnp.sum, axis=-1)}


def modified_routing(
    poses: Float[Array, "*batch inputs in_dim"],
    weights: Transforms,
    *,
    activations: Float[Array, "*batch inputs"] | None = None,
    mask: Mask = None,
    iterations: int = 3,
    squash: Squash = exp_squash,
    reading: Literal["norm", "sum"] = "norm",
    path: RoutingPath = "auto",
) -> RoutingOutput:
    """Dynamic routing whose logits grow by the outputs' lengths: b_ij += ‖v_j‖ (Eq. 7 to 11).

    From b_ij = 0, each iteration computes c_ij = softmax_j(b_ij) and v_j = squash(Σ_i c_ij û_ij).
    The logits do not depend on i, so the fast path is one matrix product, however many iterations.

    Args:
        poses: The input capsules u.
        weights: The transforms W. Without the axis of inputs, all inputs share them.
        activations: Not used: a pose's length is its activation.
        mask: The inputs to keep, by default all.
        iterations: How many times the output is computed.
        squash: The nonlinearity of every iteration.
        reading: What Eq. 10 adds to a logit: the norm of v_j, or the sum of its components.
        path: "plain" for the equations in stock JAX, or "auto" for a faster form of them.
    """
    check_votes(poses, weights, activations)
    check_squash(squash)
    check_iterations(iterations)
    if reading not in list(READINGS):
        raise unknown("reading", reading, READINGS)
    mask = check_mask(poses, mask)
    route = _equations if check_path(path) == "plain" else fast.route
    out, couplings = route(kept(poses, mask), weights, iterations, squash, READINGS[reading])
    return RoutingOutput(out, length(out), kept(couplings, mask))


def _equations(
    poses: Array, weights: Array, iterations: int, squash: Squash, read: Callable[[Array], Array]
) -> tuple[Array, Array]:
    votes = all_votes(poses, weights)

    def combine(couplings: Array) -> Array:
        return squash(product("...ij,...ije->...je", couplings, votes, poses.dtype))

    def reassign(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        logits, couplings = state
        logits += read(combine(couplings))[..., None, :]
        return logits, jax.nn.softmax(logits, axis=-1)

    zeros = jnp.zeros_like(votes[..., 0])
    _, couplings = jax.lax.fori_loop(1, iterations, reassign, (zeros, zeros + 1 / votes.shape[-2]))
    return combine(couplings), couplings
