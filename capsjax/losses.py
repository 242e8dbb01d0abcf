"""Losses for capsule networks. Each returns one value per example.

Labels may be soft: floats T of the scores' shape. A loss is then its expectation under T.
An example with a negative class index is ignored, and has a loss of 0.
A fractional or too high index is refused or, while it is traced, gives NaN. So is a row with a
negative value, or a float above 1.
"""

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Real

from capsjax.errors import CapsjaxError

__all__ = [
    "binary_cross_entropy",
    "cross_entropy",
    "dice_cross_entropy",
    "margin_loss",
    "reconstruction_loss",
    "spread_loss",
]

Soft = Float[Array, "*batch classes"]


def margin_loss(
    scores: Float[Array, "*batch classes"],
    labels: Int[Array, "*batch"] | Int[Array, "*batch classes"] | Soft,
) -> Float[Array, "*batch"]:
    """Σ_j T_j max(0, 0.9 − a_j)² + ½ (1 − T_j) max(0, a_j − 0.1)² (Sabour et al. 2017, Eq. 4).

    `labels` are class indices or, for multi-label data, multi-hot rows T.
    """
    labels = jnp.asarray(labels)
    shares = _rows(labels) if labels.shape == scores.shape else _shares(scores, labels)
    too_short = jax.nn.relu(0.9 - scores) ** 2
    too_long = 0.5 * jax.nn.relu(scores - 0.1) ** 2
    return _in_range(_mixed(shares, too_short, too_long).sum(-1), scores, labels)


def spread_loss(
    scores: Float[Array, "*batch classes"],
    labels: Int[Array, "*batch"] | Soft,
    margin: float | Float[Array, ""] = 0.9,
) -> Float[Array, "*batch"]:
    """Σ_{j≠y} max(0, margin − (a_y − a_j))² (Hinton et al. 2018, Eq. 3)."""
    labels = jnp.asarray(labels)
    if is_soft(is_label := _shares(scores, labels)):
        leads = scores[..., :, None] - scores[..., None, :]
        is_own = jnp.broadcast_to(jnp.eye(scores.shape[-1], dtype=bool), leads.shape)
        by_class = jnp.where(is_own, 0, jax.nn.relu(margin - leads) ** 2).sum(-1)
        return _in_range((labels * by_class).sum(-1), scores, labels)
    lead = jnp.where(is_label, scores, 0).sum(-1, keepdims=True) - scores
    losses = jnp.where(is_label, 0, jax.nn.relu(margin - lead) ** 2).sum(-1)
    return _in_range(losses, scores, labels)


def cross_entropy(
    logits: Float[Array, "*batch classes"], labels: Int[Array, "*batch"] | Soft
) -> Float[Array, "*batch"]:
    """−ln softmax(logits)_y. Capsule networks pass ln a_j, which makes it −ln(a_y / Σ_j a_j)."""
    labels = jnp.asarray(labels)
    losses = -_mixed(_shares(logits, labels), jax.nn.log_softmax(logits), 0).sum(-1)
    return _in_range(losses, logits, labels)


def binary_cross_entropy(
    logits: Float[Array, "*batch classes"], labels: Int[Array, "*batch classes"] | Soft
) -> Float[Array, "*batch"]:
    """−Σ_j T_j ln σ(z_j) + (1 − T_j) ln σ(−z_j), for log-odds z and multi-hot rows T."""
    if (labels := jnp.asarray(labels)).shape != logits.shape:
        raise CapsjaxError(
            f"Logits of shape {logits.shape} need a label of 0 or 1 for each, not labels of shape "
            f"{labels.shape}."
        )
    if is_soft(labels):
        losses = _mixed(labels, jax.nn.softplus(-logits), jax.nn.softplus(logits))
    else:
        losses = jax.nn.softplus(jnp.where(labels != 0, -logits, logits))
    return _in_range(losses.sum(-1), logits, labels)


def dice_cross_entropy(
    logits: Float[Array, "batch *space classes"], masks: Int[Array, "batch *space"]
) -> Float[Array, " batch"]:
    """The pixels' mean cross-entropy, plus 1 − (2 Σ p t + 1) / (Σ p + Σ t + 1), the soft Dice loss.

    The Dice term is a mean over all classes but the first. Its sums span the batch, since one
    window may lack a class. Pixels with a negative label are ignored.
    """
    if jnp.shape(masks) != logits.shape[:-1]:
        raise CapsjaxError(
            f"Logits of shape {logits.shape} need masks of shape {logits.shape[:-1]}, not "
            f"{jnp.shape(masks)}."
        )
    if logits.shape[-1] < 2:
        raise CapsjaxError("The logits need a channel for the background, and one for each class.")
    # With the short class axis first, the inner loops run along the pixels.
    logs = jax.nn.log_softmax(jnp.moveaxis(jax.lax.collapse(logits, 1, -1), -1, 0), axis=0)
    given = jax.lax.collapse(jnp.asarray(masks), 1)
    masks = given.astype(int)
    # One label stands for each mask in the check of their range.
    worst = jnp.where((given == masks).all(1), masks.max(1, initial=0), 0.5)
    truth, is_known = jax.nn.one_hot(masks, len(logs), axis=0), masks >= 0
    entropy = -(truth * logs).sum((0, 2)) / jnp.maximum(is_known.sum(1), 1)
    shares, truth = jnp.exp(logs[1:]) * is_known[None], truth[1:]
    dice = (2 * (shares * truth).sum((1, 2)) + 1) / ((shares + truth).sum((1, 2)) + 1)
    return _in_range(entropy + 1 - dice.mean(), logits, worst)


def reconstruction_loss(
    reconstructions: Float[Array, "*batch height width channels"],
    pixels: Float[Array, "*batch height width channels"],
) -> Float[Array, "*batch"]:
    """0.0005 times the summed squared error (Sabour et al. 2017, section 4.1)."""
    if reconstructions.shape != pixels.shape or pixels.ndim < 3:
        raise CapsjaxError(
            f"Reconstructions {reconstructions.shape} and pixels {pixels.shape} must both be "
            "[..., height, width, channels]."
        )
    errors = reconstructions - 1.0 * pixels  # a difference of two uint8 arrays would wrap around
    return 0.0005 * jnp.square(errors).sum((-3, -2, -1))


def is_soft(labels: Real[Array, "..."]) -> bool:
    return jnp.issubdtype(jnp.result_type(labels), jnp.floating)


def _in_range(losses: Array, scores: Array, labels: Array) -> Float[Array, "*batch"]:
    """Otherwise, labels that count from 1 would lose a class, and a row's −1 would mean "yes"."""
    if labels.shape == scores.shape:
        # The slack allows for rounding in mixed labels.
        is_off = (abs(labels - 0.5) > 0.51 if is_soft(labels) else labels < 0).any(-1)
        rule = "Rows of labels must hold values from 0 to 1."
    else:
        index, classes = labels.astype(int), scores.shape[-1]
        is_off, losses = (index >= classes) | (index != labels), jnp.where(index < 0, 0, losses)
        rule = f"Labels of {classes} classes must be whole numbers from 0 to {classes - 1}."
    if not isinstance(is_off, jax.core.Tracer) and np.any(is_off):
        raise CapsjaxError(rule)
    return jnp.where(is_off, jnp.nan, losses)


def _rows(labels: Real[Array, "*batch classes"]) -> Array:
    return labels if is_soft(labels) else labels != 0


def _mixed(shares: Array, own: Array, other: Array | float) -> Array:
    """shares · own + (1 − shares) · other, where a weight of 0 cancels an infinity."""
    if not is_soft(shares):
        return jnp.where(shares, own, other)
    return shares * jnp.where(shares == 0, 0, own) + (1 - shares) * jnp.where(shares == 1, 0, other)


def _shares(scores: Float[Array, "*batch classes"], labels: Int[Array, "*batch"] | Soft) -> Array:
    """Soft labels unchanged, or class indices as one-hot rows of booleans."""
    if is_soft(labels) and labels.shape == scores.shape:
        return labels
    if labels.shape != scores.shape[:-1]:
        raise CapsjaxError(
            f"Scores [..., classes] of shape {scores.shape} need integer labels [...] of shape "
            f"{scores.shape[:-1]}, or soft labels as floats of their own shape, not "
            f"{labels.dtype} of shape {labels.shape}."
        )
    return jax.nn.one_hot(labels.astype(int), scores.shape[-1], dtype=bool)
