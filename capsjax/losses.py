"""Losses for capsule networks. Each returns one value per example."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from capsjax.errors import CapsjaxError

__all__ = [
    "binary_cross_entropy",
    "cross_entropy",
    "margin_loss",
    "reconstruction_loss",
    "spread_loss",
]


def margin_loss(
    scores: Float[Array, "*batch classes"],
    labels: Int[Array, "*batch"] | Int[Array, "*batch classes"],
) -> Float[Array, "*batch"]:
    """Σ_j T_j max(0, 0.9 − a_j)² + ½ (1 − T_j) max(0, a_j − 0.1)² (Sabour et al. 2017, Eq. 4).

    `labels` are classes or, for several labels, the rows T of 0 and 1.
    """
    is_label = labels != 0 if jnp.shape(labels) == scores.shape else _is_label(scores, labels)
    too_short = jax.nn.relu(0.9 - scores) ** 2
    too_long = 0.5 * jax.nn.relu(scores - 0.1) ** 2
    return jnp.where(is_label, too_short, too_long).sum(-1)


def spread_loss(
    scores: Float[Array, "*batch classes"],
    labels: Int[Array, "*batch"],
    margin: float | Float[Array, ""] = 0.9,
) -> Float[Array, "*batch"]:
    """Σ_{j≠y} max(0, margin − (a_y − a_j))² (Hinton et al. 2018, Eq. 3)."""
    is_label = _is_label(scores, labels)
    lead = jnp.where(is_label, scores, 0).sum(-1, keepdims=True) - scores
    return jnp.where(is_label, 0, jax.nn.relu(margin - lead) ** 2).sum(-1)


def cross_entropy(
    logits: Float[Array, "*batch classes"], labels: Int[Array, "*batch"]
) -> Float[Array, "*batch"]:
    """−ln softmax(logits)_y. Capsule networks pass ln a_j, which makes it −ln(a_y / Σ_j a_j)."""
    return -jnp.where(_is_label(logits, labels), jax.nn.log_softmax(logits), 0).sum(-1)


def binary_cross_entropy(
    logits: Float[Array, "*batch classes"], labels: Int[Array, "*batch classes"]
) -> Float[Array, "*batch"]:
    """−Σ_j T_j ln σ(z_j) + (1 − T_j) ln σ(−z_j), for log-odds z and rows T of 0 and 1."""
    if jnp.shape(labels) != logits.shape:
        raise CapsjaxError(
            f"Logits of shape {logits.shape} need a label of 0 or 1 for each, not labels of shape "
            f"{jnp.shape(labels)}."
        )
    return jax.nn.softplus(jnp.where(labels != 0, -logits, logits)).sum(-1)


def reconstruction_loss(
    reconstructions: Float[Array, "*batch height width channels"],
    pixels: Float[Array, "*batch height width channels"],
) -> Float[Array, "*batch"]:
    """0.0005 times the summed squared error (Sabour et al. 2017, section 4.1)."""
    if reconstructions.shape != pixels.shape:
        raise CapsjaxError(
            f"Reconstructions {reconstructions.shape} and pixels {pixels.shape} must both be "
            "[..., height, width, channels]."
        )
    return 0.0005 * jnp.square(reconstructions - pixels).sum((-3, -2, -1))


def _is_label(scores: Float[Array, "*batch classes"], labels: Int[Array, "*batch"]) -> Array:
    if jnp.shape(labels) != scores.shape[:-1]:
        raise CapsjaxError(
            f"Scores [..., classes] of shape {scores.shape} need integer labels [...] of shape "
            f"{scores.shape[:-1]}, not {jnp.shape(labels)}."
        )
    return jax.nn.one_hot(labels, scores.shape[-1], dtype=bool)
