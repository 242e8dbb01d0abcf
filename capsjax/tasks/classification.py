"""The task of naming one class for each image, which every other task extends."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from capsjax.data.labels import Labels
from capsjax.errors import CapsjaxError
from capsjax.models import Output
from capsjax.tasks.batch import Targets
from capsjax.tasks.evaluation import Evaluation
from capsjax.tasks.metrics import usual_metrics

Loss = Callable[[Output, Targets], Float[Array, " batch"]]

_TAKEN = {"accuracy", "balanced_accuracy", "examples", "interval", "loss", "per_class"}


class Task:
    """Classification with one label an image. Override `loss`, `predict` or `metrics`."""

    # The last stands in where a routing's own loss does not suit the task.
    suitable_losses: Sequence[str] = ("margin", "spread", "cross_entropy")

    def loss(self, output: Output, labels: Targets, default: Loss) -> Float[Array, " batch"]:
        """Each example's loss. `default(output, labels)` is the one that the config names.

        An override may take a further argument, `context`, and may also return a dict to log.
        """
        return default(output, labels)

    def predict(self, scores: Float[Array, "batch classes"]) -> Int[Array, " batch"]:
        """Each example's class. It is traced, as `loss` is."""
        return scores.argmax(-1)

    def metrics(
        self,
        labels: Int[np.ndarray, " images"],
        predictions: Int[np.ndarray, " images"],
        scores: Float[np.ndarray, "images classes"],
    ) -> Mapping[str, float]:
        """A whole split's figures by name, beside its accuracy. See `usual_metrics`."""
        return usual_metrics(labels, predictions, scores)

    def choose_on_validation(
        self, labels: Labels, scores: Float[np.ndarray, "images classes"]
    ) -> dict[str, Any]:
        """What validation data settles of `predict`, as JSON for the run to keep."""
        return {}

    def with_choices(self, chosen: Mapping[str, Any]) -> Self:
        """The task with what `choose_on_validation` gave, which may lie among other keys."""
        return self

    def conform_labels(self, labels: Labels, classes: int) -> Labels:
        """Other data's labels in the form of the run's own."""
        if labels.ndim == 1:
            return labels
        if len(strays := np.flatnonzero(labels.sum(1) != 1)):
            raise CapsjaxError(
                f"The run names one class for each picture, but picture {strays[0]} (counted from "
                f"0) has {labels[strays[0]].sum()} labels."
            )
        return labels.argmax(1).astype(np.int32)

    def hard_labels(self, labels: Targets) -> Int[Array, " batch"]:
        """What a prediction is held against, where the labels may be soft."""
        return labels if labels.ndim == 1 else labels.argmax(-1)

    def label_names(self, prediction: Any, class_names: Sequence[str]) -> str | list[str]:
        """One image's label or prediction, by name."""
        return class_names[int(prediction)]

    def leading_class(self, scores: Float[Array, "batch classes"]) -> Int[Array, " batch"]:
        """The one class of each example that a figure explains."""
        return self.predict(scores)

    def distance_to_mistake(
        self, scores: Float[Array, "batch classes"], labels: Array
    ) -> Float[Array, " batch"]:
        """How far each example's scores are from a mistake."""
        is_label = jax.nn.one_hot(labels, scores.shape[-1], dtype=bool)
        return jnp.where(is_label, scores, 0).sum(-1) - jnp.where(is_label, -1, scores).max(-1)

    def is_right(self, scores: Float[Array, "batch classes"], labels: Any) -> Bool[Array, " batch"]:
        agrees = self._checked_prediction(scores) == labels
        return agrees.all(tuple(range(1, agrees.ndim)))

    def decide(self, scores: Float[np.ndarray, "images classes"]) -> Labels:
        """`predict`, on the host."""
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
        figures = self.metrics(labels, predictions, scores)
        if not isinstance(figures, Mapping) or not all(
            isinstance(name, str) and name not in _TAKEN and _is_number(value)
            for name, value in figures.items()
        ):
            raise CapsjaxError(
                f"{type(self).__name__}.metrics must return a dict of numbers, under names other "
                f"than {', '.join(sorted(_TAKEN))}."
            )
        # JSON has no NaN, which stands for a figure that this split leaves undefined.
        defined = {name: float(value) for name, value in figures.items() if math.isfinite(value)}
        return self._counted(class_names, labels, predictions, defined)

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


def _is_number(value: object) -> bool:
    return np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuf"  # pyright: ignore[reportArgumentType]
