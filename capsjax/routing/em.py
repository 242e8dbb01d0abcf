"""EM routing (Hinton, Sabour and Frosst, 2018), in the form that Hahn et al. (2019) released."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.errors import unknown
from capsjax.routing.contract import RoutingOutput, check_iterations
from capsjax.routing.mixtures import Fit, MixtureWeights, Moments, check_mixture, fit_mixture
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
    activations = activations_or_ones(poses, activations)
    dtype = activations.dtype
    cost_bias, activation_bias = (jnp.asarray(bias, dtype)[:, None] for bias in weights[1:])
    first_weight = len(cost_bias) if start == "ones" else 1

    def update(number: Array, moments: Moments) -> Fit:
        weight = jnp.where(number == 1, first_weight, 1)
        mass = weight * moments.mass
        mean = weight * moments.total() / (mass + 1e-12)
        variance = weight * moments.scatter(mean) / (mass + 1e-12) + variance_floor
        spread = 0.5 * jnp.log(variance).sum(axis=1)
        cost = mass[:, 0] * (poses.shape[-1] * cost_bias + spread)
        logit = lambda_final * (1 - 0.95 ** jnp.asarray(number, dtype)) * (activation_bias - cost)
        return Fit(mean, 0.5 / variance, jax.nn.log_sigmoid(logit) - spread, jax.nn.sigmoid(logit))

    out = fit_mixture(poses, activations, weights.transforms, iterations=iterations, update=update)
    return out._replace(couplings=out.couplings * first_weight) if iterations == 1 else out
