"""EM routing's M-step, from the moments of the votes."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from capsjax.routing.contract import RoutingOutput
from capsjax.routing.fast.mixtures import fit_mixture
from capsjax.routing.fast.moments import Fit, Moments
from capsjax.routing.mixtures import MixtureWeights, annealing


def route(
    poses: Array,
    activations: Array,
    weights: MixtureWeights,
    iterations: int,
    lambda_final: float,
    variance_floor: float,
    start: str,
) -> RoutingOutput:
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
        logit = lambda_final * annealing(jnp.asarray(number, dtype)) * (activation_bias - cost)
        return Fit(mean, 0.5 / variance, jax.nn.log_sigmoid(logit) - spread, jax.nn.sigmoid(logit))

    out = fit_mixture(poses, activations, weights.transforms, iterations=iterations, update=update)
    return out._replace(couplings=out.couplings * first_weight) if iterations == 1 else out
