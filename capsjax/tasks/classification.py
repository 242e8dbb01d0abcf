"""Single-label classification."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from capsjax.config.schema import CLASSIFICATION
from capsjax.data.labels import Labels, strata
from capsjax.errors import CapsjaxError
from capsjax.models import Output, Spec
from capsjax.tasks.base import BaseTask
from capsjax.tasks.batch import Batch, Targets
from capsjax.tasks.calibration import Calibration, Scores
from capsjax.tasks.evaluation import Evaluation, roc_auc


class Task(BaseTask):
    """Classification with one label an image. Override `loss`, `predict` or `metrics`."""

    kind = CLASSIFICATION
    goals: Mapping[str, int] = {"accuracy": 1, "balanced_accuracy": 1, "auc": 1}
    suitable_losses = ("margin", "spread", "cross_entropy")
    targets_survive_moves = True

    def output_shape(self, spec: Spec) -> None:
        return None

    def predict(self, scores: Float[Array, "batch classes"]) -> Int[Array, " batch"]:
        """Each example's class. It is traced, as `loss` is."""
        return scores.argmax(-1)

    def metrics(
        self,
        labels: Int[np.ndarray, " images"],
        predictions: Int[np.ndarray, " images"],
        scores: Float[np.ndarray, "images classes"],
    ) -> Mapping[str, float]:
        """ROC AUC, precision, recall and F1, as means over the classes that have images.

        With two classes it adds sensitivity and specificity, taking the second class as positive.
        """
        from scipy import special
        from sklearn import metrics  # slow to import, and `predict` has no use for it

        present, figures = np.unique(labels), {}
        if len(present) > 1 and np.isfinite(scores).all():
            # Normalise: capsule lengths do not sum to 1, and one class's length ignores its rivals.
            shares = scores / np.maximum(scores.sum(-1, np.float64, keepdims=True), 1e-30)
            if scores.min() < 0:  # a user's network gave logits
                shares = special.log_softmax(scores.astype(float), -1)
            figures["auc"] = np.mean([roc_auc(shares[:, x], labels == x) for x in present])
        means = metrics.precision_recall_fscore_support(
            labels,
            predictions,
            labels=present,
            average="macro",
            zero_division=0,  # pyright: ignore[reportArgumentType]
        )
        figures |= zip(("precision", "recall", "f1"), means, strict=False)
        for name, label in (("sensitivity", 1), ("specificity", 0)):
            if scores.shape[-1] == 2 and label in present:
                figures[name] = metrics.recall_score(labels == label, predictions == label)
        return {name: float(value) for name, value in figures.items()}

    def batch_figures(self, output: Output, batch: Batch) -> dict[str, Float[Array, ""]]:
        return {"accuracy": self.is_right(output.scores, self.hard_labels(batch.targets)).mean()}

    def calibration(self, scores: Scores, labels: Labels) -> Calibration:
        return Calibration.fit(scores, labels)

    def strata(self, labels: Labels) -> Int[np.ndarray, " images"]:
        return strata(labels)

    def summary(self, validation: Evaluation | None, test: Evaluation | None) -> dict[str, Any]:
        positive = next((x.positive for x in (validation, test) if x and x.positive), None)
        return {
            "validation_accuracy": validation and validation.accuracy,
            "validation_balanced_accuracy": validation and validation.balanced_accuracy,
            "test_accuracy": test and test.accuracy,
            "test_balanced_accuracy": test and test.balanced_accuracy,
            "test_calibration_error": test and test.calibration_error,
            **super().summary(validation, test),
            **({"positive_class": positive} if positive else {}),
            "test_per_class": test and test.per_class,
        }

    def conform_labels(self, labels: Labels, classes: int) -> Labels:
        if labels.ndim == 1:
            return labels
        if len(strays := np.flatnonzero(labels.sum(1) != 1)):
            raise CapsjaxError(
                f"The run names one class for each image, but image {strays[0]} (counted from "
                f"0) has {labels[strays[0]].sum()} labels."
            )
        return labels.argmax(1).astype(np.int32)

    def hard_labels(self, labels: Targets) -> Int[Array, " batch"]:
        """Class indices to compare predictions with, from labels that may be soft."""
        return labels if labels.ndim == 1 else labels.argmax(-1)

    def label_names(self, prediction: Any, class_names: Sequence[str]) -> str | list[str]:
        """One image's label or prediction, by name."""
        return class_names[int(prediction)]

    def leading_class(self, scores: Float[Array, "batch classes"]) -> Int[Array, " batch"]:
        """The one class of each example that the report's evidence maps explain."""
        return self.predict(scores)

    def distance_to_mistake(
        self, scores: Float[Array, "batch classes"], labels: Array
    ) -> Float[Array, " batch"]:
        """Each example's margin: its label's score minus the best other score."""
        is_label = jax.nn.one_hot(labels, scores.shape[-1], dtype=bool)
        rival = jnp.where(is_label, -jnp.inf, scores).max(-1)
        return jnp.where(is_label, scores, 0).sum(-1) - rival

    def is_right(self, scores: Float[Array, "batch classes"], labels: Any) -> Bool[Array, " batch"]:
        agrees = self._checked_prediction(scores) == labels
        return agrees.all(tuple(range(1, agrees.ndim)))

    def decide(self, scores: Float[np.ndarray, "images classes"]) -> Labels:
        values = jnp.asarray(scores)
        predictions, (_, count) = self._checked_prediction(values), self._prediction_form(values)
        predictions = np.asarray(predictions)
        if len(strays := predictions[(predictions < 0) | (predictions >= count)]):
            raise CapsjaxError(
                f"{type(self).__name__}.predict must give classes from 0 to {count - 1}, "
                f"not {strays[0]}."
            )
        return predictions

    def evaluate(
        self,
        class_names: Sequence[str],
        labels: Labels,
        scores: Float[np.ndarray, "images classes"],
    ) -> Evaluation:
        predictions = self.decide(scores)
        metrics = self._checked_metrics(labels, predictions, scores)
        return self._counted(class_names, labels, predictions, metrics)

    def _counted(
        self, class_names: Sequence[str], labels: Labels, predictions: Labels, metrics: Any
    ) -> Evaluation:
        return Evaluation.of(class_names, labels, predictions, metrics)

    def _prediction_form(self, scores: Array) -> tuple[tuple[int, ...], int]:
        """The predictions' shape, and how many values they may take."""
        return scores.shape[:1], scores.shape[-1]

    def _checked_prediction(self, scores: Array) -> Array:
        predictions, (shape, _) = jnp.asarray(self.predict(scores)), self._prediction_form(scores)
        if predictions.shape != shape or predictions.dtype.kind not in "iu":
            raise CapsjaxError(
                f"{type(self).__name__}.predict must give an integer for each example, of shape "
                f"{shape}, not {predictions.dtype} of shape {predictions.shape}."
            )
        return predictions
