"""Variational Bayes routing with diagonal covariances (Ribeiro, Leontidis and Kollias, 2020)."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import digamma
from jaxtyping import Array, Float

from capsjax.routing.chunks import in_chunks
from capsjax.routing.contract import RoutingOutput, check_iterations
from capsjax.routing.mixtures import MixtureWeights, check_mixture, matrix_votes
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
    check_iterations(iterations)

    def route(poses: Array, activations: Array) -> RoutingOutput:
        return _route(poses, activations, weights, iterations, lambda evidence: evidence)

    arrays = (poses, activations_or_ones(poses, activations))
    return in_chunks(route, arrays, poses.shape[:-2], weights.transforms.size)


def vb_map_routing(
    poses: Float[Array, "batch height width types dim"],
    weights: MixtureWeights,
    window: Window,
    *,
    activations: Float[Array, "batch height width types"] | None = None,
    iterations: int = 3,
) -> RoutingOutput:
    """`vb_routing` in every window of a map. All windows that hold an input compete for it."""
    check_iterations(iterations)
    height, width = poses.shape[1:3]

    def route(poses: Array, activations: Array) -> RoutingOutput:
        poses, activations = window.gather(poses), window.gather(activations)
        check_mixture(poses, weights, activations)
        return _route(poses, activations, weights, iterations, window.logsumexp)

    size = math.prod(window.positions(height, width)) * weights.transforms.size
    return in_chunks(route, (poses, activations_or_ones(poses, activations)), poses.shape[:1], size)


def _route(
    poses: Array,
    activations: Array,
    weights: MixtureWeights,
    iterations: int,
    share: Callable[[Array], Array],
) -> RoutingOutput:
    """The rounds. `share` turns an input's log evidence in one window into that in all."""
    votes = matrix_votes(poses, weights.transforms)
    outputs, dim = votes.shape[-2:]

    def fit(couplings: Array) -> tuple[Array, Array, Array]:
        shares = (activations[..., None] * couplings)[..., None]
        mass = shares.sum(axis=-3)[..., 0]
        count = 1 + mass  # α and κ
        # The prior acts as one more vote at 0, so nothing is divided by N, which may be 0.
        mean = jnp.sum(shares * votes, axis=-3) / count[..., None]
        squares = jnp.square(votes - mean[..., None, :, :])
        scatter = 1 + jnp.sum(shares * squares, axis=-3) + mean**2  # T
        log_weight = digamma(count) - digamma(count.sum(axis=-1, keepdims=True))  # ρ
        log_det = _digamma_sum(mass, dim) + dim * math.log(2) - jnp.log(scatter).sum(axis=-1)  # Λ
        entropy = 0.5 * (dim * (1 + math.log(2 * math.pi)) - log_det)
        score = weights.activation_bias - weights.cost_bias - jnp.exp(log_weight) * entropy

        prior = log_weight + 0.5 * (log_det - dim * math.log(2 * math.pi) - dim / count)
        precision = 0.5 * (dim + count)[..., None] / scatter
        logits = prior[..., None, :] - jnp.sum(squares * precision[..., None, :, :], axis=-1)
        evidence = jnp.maximum(share(jax.nn.logsumexp(logits, axis=-1)), _LOG_FLOOR)
        return mean, score, jnp.exp(logits - evidence[..., None])

    first = jnp.full(votes.shape[:-1], 1 / outputs, votes.dtype)
    couplings = jax.lax.fori_loop(1, iterations, lambda _, r: fit(r)[2], first)
    mean, score, _ = fit(couplings)
    return RoutingOutput(mean, score, couplings)


def _digamma_sum(mass: Array, dim: int) -> Array:
    """Σ_q ψ((ν − q)/2) over q < D, for ν = N + D + 1.

    The arguments are (N + k)/2 for k = 2 … D + 1. By ψ(x + 1) = ψ(x) + 1/x, two digammas do.
    """
    k = np.arange(2, dim, dtype=mass.dtype)
    steps = jnp.sum(2 * ((dim + 1 - k) // 2) / (mass[..., None] + k), axis=-1)
    return (dim + 1) // 2 * digamma(mass / 2 + 1) + dim // 2 * digamma(mass / 2 + 1.5) + steps
