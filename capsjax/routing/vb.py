"""Variational Bayes routing with diagonal covariances (Ribeiro, Leontidis and Kollias, 2020)."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from capsjax.routing.contract import RoutingOutput, check_iterations
from capsjax.routing.mixtures import Fit, MixtureWeights, Moments, check_mixture, fit_mixture
from capsjax.routing.numerics import activations_or_ones
from capsjax.routing.windows import Window

# The authors' floor under an input's total evidence Z. It is often reached: see `vb_routing`.
_LOG_FLOOR = math.log(1e-11)


def vb_routing(
    poses: Float[Array, "*batch inputs dim"],
    weights: MixtureWeights,
    *,
    activations: Float[Array, "*batch inputs"] | None = None,
    iterations: int = 3,
) -> RoutingOutput:
    """Fits a Bayesian mixture of Gaussians to the votes V_ij = M_i W_ij.

    Returns the values before the method's two batch normalisations, which `layers.VBRouting`
    owns: the posterior means μ_j as poses, and the unbounded scores z_j as activations.
    An input's couplings sum to 1, or to less if its evidence under all outputs is below 10⁻¹¹.

    Args:
        poses: The matrices M, flattened row by row.
        weights: W and the two biases.
        activations: The inputs' a, by default all 1.
        iterations: How many times the output is computed.
    """
    check_mixture(poses, weights, activations)
    return _route(poses, activations_or_ones(poses, activations), weights, iterations)


def vb_map_routing(
    poses: Float[Array, "batch height width types dim"],
    weights: MixtureWeights,
    window: Window,
    *,
    activations: Float[Array, "batch height width types"] | None = None,
    iterations: int = 3,
) -> RoutingOutput:
    """`vb_routing` in every window of a map. All windows that hold an input compete for it."""
    poses, activations = (
        window.gather(poses),
        window.gather(activations_or_ones(poses, activations)),
    )
    check_mixture(poses, weights, activations)
    return _route(poses, activations, weights, iterations, window.logsumexp)


def _route(
    poses: Array,
    activations: Array,
    weights: MixtureWeights,
    iterations: int,
    share: Callable[[Array], Array] | None = None,
) -> RoutingOutput:
    check_iterations(iterations)
    dim = poses.shape[-1]
    bias = jnp.asarray(weights.activation_bias - weights.cost_bias, activations.dtype)[:, None]

    def update(_: Array, moments: Moments) -> Fit:
        count = 1 + moments.mass[:, 0]  # α and κ; ν is D more
        # The prior acts as one more vote at 0, so nothing is divided by N, which may be 0.
        mean = moments.total() / count[:, None]
        scatter = 1 + moments.scatter(mean) + mean**2  # T
        log_weight = _digamma(count) - _digamma(count.sum(axis=0))  # ρ
        halves = (count[:, None] + np.arange(1, dim + 1, dtype=count.dtype)[:, None]) / 2
        log_det = jnp.sum(_digamma(halves) + math.log(2) - jnp.log(scatter), axis=1)  # Λ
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
        floor=_LOG_FLOOR,
        share=share,
    )


def _digamma(x: Array) -> Array:
    """ψ(x) for x ≥ 1, to 10⁻¹³. JAX's own has a derivative that is slow to compile and to run.

    Eight steps of ψ(x) = ψ(x + 1) − 1/x reach the range of the asymptotic series.
    """
    steps = sum(1 / (x + k) for k in range(8))
    x = x + 8
    z = 1 / x**2
    series = z * (1 / 12 - z * (1 / 120 - z * (1 / 252 - z * (1 / 240 - z / 132))))
    return jnp.log(x) - 0.5 / x - series - steps
