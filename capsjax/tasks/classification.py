"""The task of naming one class for each image, which every other task extends."""

import math
from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from capsjax.errors import CapsjaxError
from capsjax.models import Output
from capsjax.tasks.evaluation import Evaluation
from capsjax.tasks.metrics import usual_metrics

Loss = Callable[[Output, Int[Array, " batch"]], Float[Array, " batch"]]

_TAKEN = {"accuracy", "balanced_accuracy", "examples", "interval", "loss", "per_class"}


class Task:
    """Classification with one label an image. Override `loss`, `predict` or `metrics`."""

    def loss(
        self, output: Output, labels: Int[Array, " batch"], default: Loss
    ) -> Float[Array, " batch"]:
        """Each example's loss. `default(output, labels)` is the one that the config names."""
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

    def is_right(
        self, scores: Float[Array, "batch classes"], labels: Int[Array, " batch"]
    ) -> Bool[Array, " batch"]:
        return self._checked_prediction(scores) == labels

    def decide(self, scores: Float[np.ndarray, "images classes"]) -> Int[np.ndarray, " images"]:
        """`predict`, on the host."""
        predictions = np.asarray(self._checked_prediction(jnp.asarray(scores)))
        if len(strays := predictions[(predictions < 0) | (predictions >= scores.shape[-1])]):
            raise CapsjaxError(
                f"{type(self).__name__}.predict must give classes from 0 to "
                f"{scores.shape[-1] - 1}, not {strays[0]}."
            )
        return predictions

    def evaluate(
        self,
        class_names: Sequence[str],
        labels: Int[np.ndarray, " images"],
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
        return Evaluation.of(class_names, labels, predictions, defined)

    def _checked_prediction(self, scores: Array) -> Array:
        predictions = jnp.asarray(self.predict(scores))
        if predictions.shape != scores.shape[:1] or predictions.dtype.kind not in "iu":
            raise CapsjaxError(
                f"{type(self).__name__}.predict must give an integer for each example, of shape "
                f"{scores.shape[:1]}, not {predictions.dtype} of shape {predictions.shape}."
            )
        return predictions


def _is_number(value: object) -> bool:
    return np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuf"  # pyright: ignore[reportArgumentType]
