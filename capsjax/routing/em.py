"""EM routing (Hinton, Sabour and Frosst, 2018), in the form that Hahn et al. (2019) released."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.errors import unknown
from capsjax.routing.chunks import in_chunks
from capsjax.routing.contract import RoutingOutput, check_iterations
from capsjax.routing.mixtures import MixtureWeights, check_mixture, matrix_votes
from capsjax.routing.numerics import activations_or_ones

STARTS = ("uniform", "ones")


def em_routing(
    poses: Float[Array, "*batch inputs dim"],
    weights: MixtureWeights,
    *,
    activations: Float[Array, "*batch inputs"] | None = None,
    iterations: int = 3,
    lambda_final: float = 0.01,
    variance_floor: float = 5e-4,
    start: Literal["uniform", "ones"] = "uniform",
) -> RoutingOutput:
    """Fits one Gaussian an output to the votes V_ij = M_i W_ij, by expectation maximisation.

    Round t weighs the votes by a_i R_ij, which sum to N_j, and takes their mean μ_j and variance
    s_j. The activation is a′_j = σ(λ·(β_a,j − N_j Σ_h (β_u,j + ½ ln s_jh))). Between rounds, R_ij
    becomes the posterior of output j, given V_ij and the prior a′_j.

    Args:
        poses: The matrices M, flattened row by row.
        weights: W and the two biases.
        activations: The inputs' a, by default all 1.
        iterations: How many times the output is computed.
        lambda_final: The inverse temperature of round t is λ = lambda_final·(1 − 0.95^t).
        variance_floor: Added to s, which would collapse for an output that captures one input.
        start: Whether R starts at 1/n, as published, or at 1, as in Hahn et al.'s code.
    """
    check_mixture(poses, weights, activations)
    check_iterations(iterations)
    if start not in STARTS:
        raise unknown("start", start, STARTS)
    inputs, _, outputs, _ = weights.transforms.shape

    def route(poses: Array, activations: Array) -> RoutingOutput:
        votes = matrix_votes(poses, weights.transforms)

        def fit(step: Array | int, couplings: Array) -> tuple[Array, Array, Array]:
            shares = (activations[..., None] * couplings)[..., None]
            mass = shares.sum(axis=1)
            mean = jnp.sum(shares * votes, axis=1) / (mass + 1e-12)
            squares = jnp.square(votes - mean[:, None])
            variance = jnp.sum(shares * squares, axis=1) / (mass + 1e-12) + variance_floor
            spread = 0.5 * jnp.log(variance).sum(axis=-1)
            cost = mass[..., 0] * (votes.shape[-1] * weights.cost_bias + spread)
            sharpness = lambda_final * (1 - 0.95 ** jnp.asarray(step, votes.dtype))
            logit = sharpness * (weights.activation_bias - cost)
            distances = jnp.sum(squares * (0.5 / variance)[:, None], axis=-1)
            prior = jax.nn.log_sigmoid(logit) - spread
            return mean, logit, jax.nn.softmax(prior[:, None] - distances, axis=-1)

        first = jnp.full(votes.shape[:-1], 1 if start == "ones" else 1 / outputs, votes.dtype)
        couplings = jax.lax.fori_loop(1, iterations, lambda t, r: fit(t, r)[2], first)
        mean, logit, _ = fit(iterations, couplings)
        return RoutingOutput(mean, jax.nn.sigmoid(logit), couplings)

    arrays = (poses, activations_or_ones(poses, activations))
    return in_chunks(route, arrays, poses.shape[:-2], inputs * outputs * poses.shape[-1])
