"""The task of giving each pixel or voxel a class."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from capsjax.config.schema import SEGMENTATION
from capsjax.models import Output, Spec
from capsjax.tasks.base import BaseTask
from capsjax.tasks.evaluation import Figures

Overlaps = Int[np.ndarray, "cases 3 classes"]
"""The pixels of each class that are true, that are predicted, and that are both."""


class Segmentation(BaseTask):
    """Segmentation. The network and the loss see windows, with -1 where a pixel has no label.

    Metrics are over whole cases, at their own size. The first class is the background.
    """

    kind = SEGMENTATION
    goals: Mapping[str, int] = {"dice": 1, "iou": 1}
    suitable_losses = ("dice_cross_entropy",)

    def output_shape(self, spec: Spec) -> tuple[int, ...]:
        return (*spec.targets.shape, len(spec.class_names))

    def statistics(self, labels: Int[np.ndarray, "cases classes"]) -> dict[str, list[float]]:
        return {"shares": (labels.sum(0) / labels.sum()).tolist()}

    def scores(self, output: Output, pixels: Array) -> Float[Array, "batch *space classes"]:
        return jax.nn.softmax(output.logits)

    def metrics(self, labels: Any, predictions: Any, scores: Overlaps) -> Mapping[str, float]:
        """Each class's mean over the cases, such as "dice_1", and the means of those."""
        figures, each = {}, {}
        for figure, values in by_case(scores).items():
            means = np.ma.masked_invalid(values).mean(0)
            # Without any foreground to find, predicting none would be perfect.
            figures[figure] = means.mean() if scores[:, 0, 1:].any() else np.nan
            names = self.spec.class_names[1:] if len(means) > 1 else ()
            each |= zip([f"{figure}_{x}" for x in names], means.filled(np.nan), strict=False)
        return figures | each

    def evaluate(self, class_names: Any, labels: Any, scores: Overlaps) -> Figures:
        return Figures(len(labels), self._checked_metrics(labels, scores, scores))


def overlaps(
    truth: np.ndarray, predicted: np.ndarray, classes: int
) -> Int[np.ndarray, "3 classes"]:
    """One case's true, predicted and shared pixels per class. Ignored pixels are left out."""
    counts, parts = np.zeros((256, classes), int), truth.size // 2**20 + 1
    for true, found in zip(*(np.array_split(x, parts) for x in (truth, predicted)), strict=True):
        pairs = true.ravel().astype(int) * classes + found.ravel()
        counts += np.bincount(pairs, minlength=counts.size).reshape(counts.shape)
    return np.stack([counts[:classes].sum(1), counts[:classes].sum(0), counts.diagonal()])


def by_case(counts: Overlaps) -> dict[str, Float[np.ndarray, "cases foreground"]]:
    """Dice = 2|T∩P| / (|T| + |P|) and IoU = |T∩P| / |T∪P|. They are NaN where both are empty."""
    true, predicted, both = counts[..., 1:].swapaxes(0, 1)
    with np.errstate(invalid="ignore"):
        return {"dice": 2 * both / (true + predicted), "iou": both / (true + predicted - both)}
