"""EM routing (Hinton, Sabour and Frosst, 2018), in the form that Hahn et al. (2019) released."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.errors import unknown
from capsjax.routing.contract import RoutingOutput, RoutingPath, check_iterations, takes_plain_path
from capsjax.routing.fast import em as fast
from capsjax.routing.masks import Mask, check_mask, kept
from capsjax.routing.mixtures import (
    MixtureWeights,
    annealing,
    check_mixture,
    matrix_votes,
    sum_inputs,
)
from capsjax.routing.numerics import activations_or_ones

STARTS = ("uniform", "ones")


def em_routing(
    poses: Float[Array, "*batch inputs dim"],
    weights: MixtureWeights,
    *,
    activations: Float[Array, "*batch inputs"] | None = None,
    mask: Mask = None,
    iterations: int = 3,
    lambda_final: float = 0.01,
    variance_floor: float = 5e-4,
    start: Literal["uniform", "ones"] = "uniform",
    path: RoutingPath = "auto",
) -> RoutingOutput:
    """Fits one Gaussian an output to the votes V_ij = M_i W_ij, by expectation maximisation.

    Iteration t weighs the votes by a_i R_ij, which sum to N_j, and takes their mean μ_j and
    variance s_j. The activation is a′_j = σ(λ·(β_a,j − N_j Σ_h (β_u,j + ½ ln s_jh))). Between
    iterations, R_ij becomes the posterior of output j, given V_ij and the prior a′_j.

    Args:
        poses: The matrices M, flattened row by row.
        weights: W and the two biases.
        activations: The inputs' a, by default all 1.
        mask: The inputs to keep, by default all.
        iterations: How many times the output is computed.
        lambda_final: The inverse temperature of iteration t is λ = lambda_final·(1 − 0.95^t).
        variance_floor: Added to s, which would collapse for an output that captures one input.
        start: Whether R starts at 1/n, as published, or at 1, as in Hahn et al.'s code.
        path: "plain" for the equations in stock JAX, or "auto" for a faster form of them.
    """
    check_mixture(poses, weights, activations)
    check_iterations(iterations)
    if start not in STARTS:
        raise unknown("start", start, STARTS)
    mask = check_mask(poses, mask)
    poses, activations = kept(poses, mask), kept(activations_or_ones(poses, activations), mask)
    given = (activations, weights, iterations, lambda_final, variance_floor, start)
    if takes_plain_path(path, poses):
        out = route_votes(matrix_votes(poses, weights.transforms), *given)
    else:
        out = fast.route(poses, *given)
    return out._replace(couplings=kept(out.couplings, mask))


def route_votes(
    votes: Float[Array, "*batch inputs outputs dim"],
    activations: Float[Array, "*batch inputs"],
    weights: MixtureWeights,
    iterations: int,
    lambda_final: float,
    variance_floor: float,
    start: str,
) -> RoutingOutput:
    """The equations, on votes that are already made."""

    def m_step(number: Array | int, couplings: Array) -> tuple[Array, Array, Array]:
        shares = (activations[..., None] * couplings)[..., None]
        mass = sum_inputs(shares)
        mean = sum_inputs(shares * votes) / (mass + 1e-12)
        variance = sum_inputs(shares * (votes - mean) ** 2) / (mass + 1e-12) + variance_floor
        cost = jnp.sum(mass * (weights.cost_bias[:, None] + jnp.log(variance) / 2), axis=-1)
        inverse_temperature = lambda_final * annealing(jnp.asarray(number, votes.dtype))
        return mean, variance, inverse_temperature * (weights.activation_bias - cost)

    def e_step(mean: Array, variance: Array, logit: Array) -> Array:
        log_density = -jnp.sum(jnp.log(variance) + (votes - mean) ** 2 / variance, axis=-1) / 2
        return jax.nn.softmax(jax.nn.log_sigmoid(logit) + log_density, axis=-1)

    first = jnp.full_like(votes[..., 0], 1 if start == "ones" else 1 / votes.shape[-2])
    couplings = jax.lax.fori_loop(1, iterations, lambda *state: e_step(*m_step(*state)), first)
    mean, _, logit = m_step(iterations, couplings)
    return RoutingOutput(mean.squeeze(-3), jax.nn.sigmoid(logit.squeeze(-2)), couplings)
