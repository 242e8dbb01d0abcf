"""From scores to probabilities, fitted on held-out images."""

import dataclasses
import logging
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from capsjax.data.labels import Labels, as_rows

logger = logging.getLogger(__name__)

Scores = Float[np.ndarray, "images classes"]

_FLOOR = 1e-5  # added inside logarithms, to hide float32's rounding of scores near 0 or 1
_RIDGE = 1e-3
_BINS = 15
_FEW_IMAGES = 20


@dataclasses.dataclass(frozen=True)
class Calibration:
    """A class's logit is a·ln s + b·s − c·ln(1 − s) + d, for its score s.

    The first term is temperature scaling of a softmax, the second suits a capsule's length, and
    the third completes a sigmoid's logit. As a, b and c are not negative, the order of the classes
    stays.

    Attributes:
        coefficients: a, b, c and d, which all classes share.
        exclusive: whether the probabilities are the logits' softmax, or each one's sigmoid.
    """

    coefficients: tuple[float, ...]
    exclusive: bool

    @classmethod
    def fit(cls, scores: Scores, labels: Labels) -> Self:
        """Minimises the cross-entropy, as if one more image had been wrong (after Platt, 1999).

        A small validation split is often 100% correct, which would otherwise give probabilities of
        1.
        """
        from scipy import optimize, special

        (count, classes), exclusive = scores.shape, labels.ndim == 1
        if count < _FEW_IMAGES:
            logger.info("The probabilities are rough: they are fitted on %d images.", count)
        truth, terms = as_rows(labels, classes), np.stack(_terms(scores.astype(float), np), -1)
        targets = (count * truth + (1 - truth) / max(classes - 1, 1)) / (count + 1)

        def loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
            logits = terms @ coefficients
            if exclusive:
                totals, found = special.logsumexp(logits, -1), special.softmax(logits, -1)
            else:
                totals, found = np.logaddexp(logits, 0), special.expit(logits)
            value = np.sum(totals) - np.sum(targets * logits) + _RIDGE * coefficients @ coefficients
            return value, np.tensordot(found - targets, terms, 2) + 2 * _RIDGE * coefficients

        bounds = [(0, None), (1e-2, None), (0, None), (None, None)]  # b > 0 keeps classes apart
        best = optimize.minimize(loss, np.array([1.0, 1, 0, 0]), jac=True, bounds=bounds)
        return cls(tuple(best.x.tolist()), exclusive)

    def __call__(self, scores: Any) -> Float[Array, "images classes"]:
        terms = zip(self.coefficients, _terms(jnp.asarray(scores, jnp.float32), jnp), strict=True)
        logits = jnp.asarray(sum(coefficient * term for coefficient, term in terms))
        return (jax.nn.softmax if self.exclusive else jax.nn.sigmoid)(logits)


def _terms(scores: Any, library: Any) -> list[Any]:
    inside = library.clip(scores, 0, 1)
    low, high = library.log(inside + _FLOOR), -library.log(1 - inside + _FLOOR)
    return [low, scores, high, library.ones_like(scores)]


class Bin(NamedTuple):
    """One bin of predicted probabilities: their mean, the share that came true, and their count."""

    probability: float
    frequency: float
    claims: int


def reliability(probabilities: Scores, labels: Labels) -> list[Bin]:
    """The non-empty bins, of 15. It counts an image's top class, or for multi-label every class."""
    claimed, is_true = probabilities.ravel(), labels.ravel() == 1
    if labels.ndim == 1:
        claimed, is_true = probabilities.max(1), probabilities.argmax(1) == labels
    bins = np.minimum(np.floor(claimed * _BINS), _BINS - 1)
    members = (bins == each for each in np.unique(bins))
    return [Bin(float(claimed[x].mean()), float(is_true[x].mean()), int(x.sum())) for x in members]


def calibration_error(probabilities: Scores, labels: Labels) -> float:
    """The expected calibration error: the mean gap between a bin's probability and frequency."""
    probability, frequency, claims = np.transpose(reliability(probabilities, labels))
    return float(np.average(np.abs(probability - frequency), weights=claims))
