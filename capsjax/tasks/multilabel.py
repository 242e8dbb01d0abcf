"""Multi-label classification."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from capsjax.config.schema import MULTILABEL
from capsjax.data.labels import Labels, as_rows
from capsjax.losses import is_soft
from capsjax.tasks.batch import Targets
from capsjax.tasks.classification import Task
from capsjax.tasks.evaluation import Evaluation, roc_auc

_USUAL_THRESHOLD = 0.5


@dataclasses.dataclass(frozen=True)
class MultiLabelEvaluation(Evaluation):
    """Multi-label results. Accuracy means exact match, and a class's accuracy means its recall.

    Attributes:
        confusion: for each class, the counts by its label (0 or 1) and its prediction.
        matches: the number of images for which every class is predicted correctly.
    """

    matches: int = 0

    _ACCURACY, _OF_A_CLASS, _CLASS_MEAN = "Exact match", "recall", "mean recall"

    @property
    def examples(self) -> int:
        return int(self.confusion[0].sum())

    @property
    def right(self) -> int:
        return self.matches

    @property
    def class_counts(self) -> tuple[np.ndarray, np.ndarray]:
        return self.confusion[:, 1].sum(1), self.confusion[:, 1, 1]

    @property
    def only_prediction(self) -> str | None:
        predicted, labelled = self.confusion[:, :, 1].sum(1), self.class_counts[0]
        if (predicted % self.examples).any() or not (labelled % self.examples).any():
            return None
        return " + ".join(np.array(self.class_names)[predicted > 0]) or "none"


class MultiLabel(Task):
    """Classification with any number of labels per image. Labels and predictions are multi-hot.

    A class is predicted where its score reaches its threshold.

    Attributes:
        thresholds: one for each class once validation data has chosen them, and until then 0.5.
    """

    kind = MULTILABEL
    suitable_losses = ("margin", "binary_cross_entropy")
    thresholds: Sequence[float] | float = _USUAL_THRESHOLD

    def predict(self, scores: Float[Array, "batch classes"]) -> Int[Array, "batch classes"]:
        return (scores >= self._limits()).astype(jnp.int32)

    def metrics(
        self,
        labels: Int[np.ndarray, "images classes"],
        predictions: Int[np.ndarray, "images classes"],
        scores: Float[np.ndarray, "images classes"],
    ) -> Mapping[str, float]:
        """All but `*_match` and `micro_f1` are means over the classes present.

        `ranked_match` needs no threshold: an image's labels must have its highest scores. It
        counts only the images that have a label.
        """
        from sklearn import metrics

        is_shown, is_predicted = labels == 1, predictions == 1
        lowest, rival = np.where(is_shown, scores, np.inf), np.where(is_shown, -np.inf, scores)
        figures = {"exact_match": np.mean((labels == predictions).all(1))}
        if len(present := np.flatnonzero(is_shown.any(0))):
            figures["ranked_match"] = np.mean((lowest.min(1) > rival.max(1))[is_shown.any(1)])
            found, shown, said = (
                x.sum(0) for x in (is_shown & is_predicted, is_shown, is_predicted)
            )
            figures["precision"] = np.mean(found[present] / np.maximum(said[present], 1))
            figures["recall"] = np.mean(found[present] / shown[present])
            figures["f1"] = np.mean(2 * found[present] / (said + shown)[present])
            figures["micro_f1"] = 2 * found.sum() / (said + shown).sum()
        if len(present) and np.isfinite(scores).all():
            precisions = [
                metrics.average_precision_score(is_shown[:, x], scores[:, x]) for x in present
            ]
            figures["mean_average_precision"] = np.mean(precisions)
            if mixed := [x for x in present if not is_shown[:, x].all()]:
                figures["auc"] = np.mean([roc_auc(scores[:, x], is_shown[:, x]) for x in mixed])
        return {name: float(value) for name, value in figures.items()}

    def choose_on_validation(
        self, labels: Labels, scores: Float[np.ndarray, "images classes"]
    ) -> dict[str, Any]:
        return {"thresholds": list(map(_best_threshold, labels.T == 1, scores.T))}

    def with_choices(self, chosen: Mapping[str, Any]) -> Self:
        task = copy.copy(self)
        task.thresholds = chosen.get("thresholds", self.thresholds)
        return task

    def conform_labels(self, labels: Labels, classes: int) -> Labels:
        return as_rows(labels, classes)

    def hard_labels(self, labels: Targets) -> Int[Array, "batch classes"]:
        return (labels >= 0.5).astype(jnp.int32) if is_soft(labels) else labels

    def label_names(self, prediction: Any, class_names: Sequence[str]) -> list[str]:
        return [class_names[position] for position in np.flatnonzero(prediction).tolist()]

    def leading_class(self, scores: Float[Array, "batch classes"]) -> Int[Array, " batch"]:
        return (scores - self._limits()).argmax(-1)

    def distance_to_mistake(
        self, scores: Float[Array, "batch classes"], labels: Array
    ) -> Float[Array, " batch"]:
        return ((2 * labels - 1) * (scores - self._limits())).min(-1)

    def _limits(self) -> Float[np.ndarray, "1 classes"]:
        return np.array(self.thresholds, np.float32, ndmin=2)

    def _prediction_form(self, scores: Array) -> tuple[tuple[int, ...], int]:
        return scores.shape, 2

    def _counted(
        self, class_names: Sequence[str], labels: Labels, predictions: Labels, metrics: Any
    ) -> Evaluation:
        cells = 4 * np.arange(len(class_names)) + 2 * labels + predictions
        confusion = np.bincount(cells.ravel(), minlength=4 * len(class_names)).reshape(-1, 2, 2)
        matches = int((labels == predictions).all(1).sum())
        return MultiLabelEvaluation(tuple(class_names), confusion, metrics, matches)


def _best_threshold(
    is_shown: Bool[np.ndarray, " images"], scores: Float[np.ndarray, " images"]
) -> float:
    """The threshold with the best F1, midway between two scores. Ties go to the nearest to 0.5."""
    if is_shown.all() or not is_shown.any() or not np.isfinite(scores).all():
        return _USUAL_THRESHOLD
    values = np.unique(scores)
    candidates = np.append((values[:-1] + values[1:]) / 2, np.float32(_USUAL_THRESHOLD))
    predicted, found = (
        len(x) - np.sort(x).searchsorted(candidates) for x in (scores, scores[is_shown])
    )
    best = candidates[(f1 := 2 * found / (predicted + is_shown.sum())) == f1.max()]
    return float(best[np.abs(best - _USUAL_THRESHOLD).argmin()])
