"""VB routing's posteriors, from the moments of the votes."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from capsjax.routing.contract import RoutingOutput
from capsjax.routing.fast.mixtures import fit_mixture
from capsjax.routing.fast.moments import Fit, Moments
from capsjax.routing.mixtures import MixtureWeights
from capsjax.routing.numerics import digamma


def route(
    poses: Array,
    activations: Array,
    weights: MixtureWeights,
    iterations: int,
    floor: float,
    share: Callable[[Array], Array] | None,
) -> RoutingOutput:
    dim = poses.shape[-1]
    bias = jnp.asarray(weights.activation_bias - weights.cost_bias, activations.dtype)[:, None]

    def update(_: Array, moments: Moments) -> Fit:
        count = 1 + moments.mass[:, 0]  # α and κ; ν is D more
        # The prior acts as one more vote at 0, so nothing is divided by N, which may be 0.
        mean = moments.total() / count[:, None]
        scatter = 1 + moments.scatter(mean) + mean**2  # T
        log_weight = digamma(count) - digamma(count.sum(axis=0))  # ρ
        halves = (count[:, None] + np.arange(1, dim + 1, dtype=count.dtype)[:, None]) / 2
        log_det = jnp.sum(digamma(halves) + math.log(2) - jnp.log(scatter), axis=1)  # Λ
        prior = log_weight + 0.5 * (log_det - dim * math.log(2 * math.pi) - dim / count)
        entropy = 0.5 * (dim * (1 + math.log(2 * math.pi)) - log_det)
        precision = 0.5 * (dim + count)[:, None] / scatter
        return Fit(mean, precision, prior, bias - jnp.exp(log_weight) * entropy)

    return fit_mixture(
        poses,
        activations,
        weights.transforms,
        iterations=iterations,
        update=update,
        floor=floor,
        share=share,
    )
