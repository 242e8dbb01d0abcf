"""Modified dynamic routing (Hollósi, Ballagi and Pozna, 2023)."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.errors import unknown
from capsjax.routing.contract import RoutingOutput, check_iterations, check_votes
from capsjax.routing.numerics import length, summed_votes
from capsjax.routing.squashing import Squash, exp_squash

READINGS: dict[str, Callable[[Array], Array]] = {"norm": length, "sum": partial(jnp.sum, axis=-1)}


def modified_routing(
    poses: Float[Array, "*batch inputs in_dim"],
    weights: Float[Array, "inputs in_dim outputs out_dim"],
    *,
    activations: Float[Array, "*batch inputs"] | None = None,
    iterations: int = 3,
    squash: Squash = exp_squash,
    reading: Literal["norm", "sum"] = "norm",
) -> RoutingOutput:
    """Dynamic routing whose logits grow by the outputs' lengths: b_ij += ‖v_j‖ (Eq. 7 to 11).

    The logits do not depend on i. So U_j = Σ_i W_ij u_i is formed once, without the votes, and
    the rounds v_j = squash(c_j U_j) work on one logit an output. This is exact.

    Args:
        poses: The input capsules u.
        weights: The transforms W.
        activations: Not used: a pose's length is its activation.
        iterations: How many times the output is computed.
        squash: The nonlinearity of every round.
        reading: What Eq. 10 adds to a logit: the norm of v_j, or the sum of its components.
    """
    check_votes(poses, weights, activations)
    check_iterations(iterations)
    if reading not in list(READINGS):
        raise unknown("reading", reading, READINGS)
    total = summed_votes(poses, weights)
    outputs = total.shape[-2]

    def reassign(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        logits, _couplings, out = state
        logits = logits + READINGS[reading](out)
        couplings = jax.nn.softmax(logits, axis=-1)
        return logits, couplings, squash(couplings[..., None] * total)

    logits = jnp.zeros_like(total[..., 0])
    first = (logits, logits + 1 / outputs, squash(total / outputs))
    _, couplings, out = jax.lax.fori_loop(1, iterations, reassign, first)
    couplings = jnp.broadcast_to(couplings[..., None, :], (*poses.shape[:-1], outputs))
    return RoutingOutput(out, length(out), couplings)
