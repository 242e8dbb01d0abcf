"""Variational Bayes routing with diagonal covariances (Ribeiro, Leontidis and Kollias, 2020)."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from capsjax.routing.contract import RoutingOutput, RoutingPath, check_iterations, takes_plain_path
from capsjax.routing.fast import vb as fast
from capsjax.routing.masks import Mask, check_mask, gather_mask, kept
from capsjax.routing.mixtures import MixtureWeights, check_mixture, matrix_votes, sum_inputs
from capsjax.routing.numerics import activations_or_ones, digamma
from capsjax.routing.windows import Window

# The authors' floor under an input's total evidence Z. It is often reached: see `vb_routing`.
_LOG_FLOOR = math.log(1e-11)


def vb_routing(
    poses: Float[Array, "*batch inputs dim"],
    weights: MixtureWeights,
    *,
    activations: Float[Array, "*batch inputs"] | None = None,
    mask: Mask = None,
    iterations: int = 3,
    path: RoutingPath = "auto",
) -> RoutingOutput:
    """Fits a Bayesian mixture of Gaussians to the votes V_ij = M_i W_ij.

    Returns the values before the method's two batch normalisations, which `layers.VBRouting`
    owns: the posterior means μ_j as poses, and the unbounded scores z_j as activations.
    An input's couplings sum to 1, or to less if its evidence under all outputs is below 10⁻¹¹.

    Args:
        poses: The matrices M, flattened row by row.
        weights: W and the two biases.
        activations: The inputs' a, by default all 1.
        mask: The inputs to keep, by default all.
        iterations: How many times the output is computed.
        path: "plain" for the equations in stock JAX, or "auto" for a faster form of them.
    """
    check_mixture(poses, weights, activations)
    mask = check_mask(poses, mask)
    poses, activations = kept(poses, mask), kept(activations_or_ones(poses, activations), mask)
    route = _equations if takes_plain_path(path, poses) else fast.route
    out = route(poses, activations, weights, check_iterations(iterations), _LOG_FLOOR, None)
    return out._replace(couplings=kept(out.couplings, mask))


def vb_map_routing(
    poses: Float[Array, "batch height width types dim"],
    weights: MixtureWeights,
    window: Window,
    *,
    activations: Float[Array, "batch height width types"] | None = None,
    mask: Mask = None,
    iterations: int = 3,
    path: RoutingPath = "auto",
) -> RoutingOutput:
    """`vb_routing` in every window of a map. All windows that hold an input compete for it."""
    activations = kept(activations_or_ones(poses, activations), mask)
    poses, activations = window.gather(kept(poses, mask)), window.gather(activations)
    check_mixture(poses, weights, activations)
    route = _equations if takes_plain_path(path, poses) else fast.route
    out = route(poses, activations, weights, iterations, _LOG_FLOOR, window.logsumexp)
    return out._replace(couplings=kept(out.couplings, gather_mask(window, mask)))


def _equations(
    poses: Array,
    activations: Array,
    weights: MixtureWeights,
    iterations: int,
    floor: float,
    share: Callable[[Array], Array] | None,
) -> RoutingOutput:
    """The priors are α = κ = 1, ν = D + 1, a mean of 0 and a scatter of 1.

    `share` adds to an input's ln Z what other windows claim of it.
    """
    votes, dim = matrix_votes(poses, weights.transforms), poses.shape[-1]

    def posterior(couplings: Array) -> tuple[Array, ...]:
        shares = (activations[..., None] * couplings)[..., None]
        count = 1 + sum_inputs(shares)  # α and κ; ν is D more
        # The prior acts as one more vote at 0, so nothing is divided by N, which may be 0.
        mean = sum_inputs(shares * votes) / count
        scatter = 1 + sum_inputs(shares * (votes - mean) ** 2) + mean**2  # T
        log_weight = digamma(count) - digamma(count.sum(axis=-2, keepdims=True))  # ρ
        halves = (count + dim - np.arange(dim, dtype=count.dtype)) / 2
        log_precision = digamma(halves) + math.log(2) - jnp.log(scatter)  # its sum is Λ
        return count, mean, scatter, log_weight[..., 0], log_precision.sum(axis=-1)

    def reassign(_: int, couplings: Array) -> Array:
        count, mean, scatter, log_weight, log_det = posterior(couplings)
        distance = jnp.sum(1 / count + (count + dim) * (votes - mean) ** 2 / scatter, axis=-1)
        logits = log_weight + (log_det - dim * math.log(2 * math.pi) - distance) / 2
        evidence = jax.nn.logsumexp(logits, axis=-1)  # ln Z
        evidence = evidence if share is None else share(evidence)
        return jnp.exp(logits - jnp.maximum(evidence, floor)[..., None])

    uniform = jnp.full_like(votes[..., 0], 1 / votes.shape[-2])
    couplings = jax.lax.fori_loop(1, iterations, reassign, uniform)
    _, mean, _, log_weight, log_det = posterior(couplings)
    entropy = (dim * (1 + math.log(2 * math.pi)) - log_det) / 2
    scores = weights.activation_bias - weights.cost_bias - jnp.exp(log_weight) * entropy
    return RoutingOutput(mean.squeeze(-3), scores.squeeze(-2), couplings)
