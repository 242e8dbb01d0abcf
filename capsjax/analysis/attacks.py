"""Accuracy under FGSM (Goodfellow et al. 2015) and PGD (Madry et al. 2018)."""

from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from capsjax.config.schema import LOSSES
from capsjax.data import Split
from capsjax.models.blueprint import Weights
from capsjax.recipe.objectives import built_in_loss
from capsjax.runs.classifier import Classifier
from capsjax.tasks import Task

Pixels = Float[np.ndarray, "images rows columns channels"]
Holds = Bool[np.ndarray, " images"]

_PGD_STEPS = 40
_PGD_REACH = 2.5  # the steps' total length, in units of ε
_MOST_IN_A_BATCH = 32


class Attacker:
    """Changes each pixel, on the scale from 0 to 1, by at most ε.

    Squashing can hide a loss's gradient, so each attack targets both the run's loss and the margin
    between the scores. An image survives only if it stays correct at every step of both.
    """

    def __init__(self, classifier: Classifier, sample: Split) -> None:
        self._classifier, self._labels = classifier, sample.labels
        self._pixels = np.asarray(classifier.preprocessing.pixels(sample.images[:]))
        loss = classifier.record.resolved_config.train.loss
        # A custom loss is not imported with a run, so a built-in loss stands in for it.
        self._loss = built_in_loss(
            loss if loss in LOSSES else classifier.task.suitable_losses[-1], 1
        )
        self._probe = jax.jit(self._slopes)
        self.is_right = self._holds(np.ones(len(sample), bool), 0, 0, by_margin=False)

    def accuracies(self, epsilons: Sequence[float]) -> dict[str, float]:
        """Accuracies keyed like "pgd_0.1". An image lost at one ε counts as lost at larger ones."""
        found = {}
        for name, steps in (("fgsm", 1), ("pgd", _PGD_STEPS)):
            holds = self.is_right
            for epsilon in sorted(epsilons):
                # An FGSM step is valid for PGD too, and cheaply removes the easy images first.
                for count in sorted({1, steps}):
                    for by_margin in (True, False):
                        holds = self._holds(holds, epsilon, count, by_margin=by_margin)
                found[f"{name}_{epsilon:g}"] = float(holds.mean())
        return found

    def _holds(self, held: Holds, epsilon: float, steps: int, *, by_margin: bool) -> Holds:
        """Which of the `held` images are still classified correctly after `steps` attack steps."""
        # Raw values may already lie outside [0, 1].
        least = np.maximum(self._pixels - epsilon, np.minimum(self._pixels, 0))
        most = np.minimum(self._pixels + epsilon, np.maximum(self._pixels, 1))
        pixels, size, held = self._pixels.copy(), epsilon, held.copy()
        if steps > 1:
            pixels += np.random.RandomState(0).uniform(-epsilon, epsilon, pixels.shape)
            size = _PGD_REACH * epsilon / steps
        batch = min(_MOST_IN_A_BATCH, self._classifier.config.train.batch_size)
        for _ in range(steps + 1):
            pixels, rows = np.clip(pixels, least, most), np.flatnonzero(held)
            for start in range(0, len(rows), batch):
                part = np.resize(rows[start : start + batch], batch)
                arguments = (self._classifier.weights, pixels[part], self._labels[part], by_margin)
                signs, held[part] = jax.device_get(self._probe(*arguments))
                pixels[part] += size * signs
        return held

    def _slopes(
        self, weights: Weights, pixels: Array, labels: Array, by_margin: Array
    ) -> tuple[Array, Bool[Array, " batch"]]:
        """The sign of the attack's gradient at each pixel, and whether each image is correct."""
        classifier, task = self._classifier, cast(Task, self._classifier.task)

        def harm(pixels: Array) -> tuple[Array, Array]:
            network = classifier.blueprint.network(weights)
            output = network(classifier.preprocessing.standardize(pixels))
            margins = task.distance_to_mistake(output.scores, labels)
            harms = jnp.where(by_margin, -margins, self._loss(output, labels, None))
            return harms.sum(), task.is_right(output.scores, labels)

        slopes, is_right = jax.grad(harm, has_aux=True)(pixels)
        return jnp.sign(jnp.nan_to_num(slopes)), is_right
