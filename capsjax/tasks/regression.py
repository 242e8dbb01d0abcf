"""The task of predicting one or several numbers for each image."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Array, Float

from capsjax.config.schema import REGRESSION
from capsjax.errors import CapsjaxError
from capsjax.models import Output, Spec
from capsjax.tasks.base import BaseTask
from capsjax.tasks.batch import Batch

Numbers = Float[np.ndarray, "images *numbers"]

_LEAST_STEPS = 20  # one standard deviation of a target must span this many float32 steps


class Regression(BaseTask):
    """Regression. The network and the loss see targets standardised over the training split.

    So units do not matter, and several targets count equally. All else is in the targets' units.
    """

    kind = REGRESSION
    goals: Mapping[str, int] = {"r2": 1, "mae": -1, "rmse": -1}
    result = "values"

    def output_shape(self, spec: Spec) -> tuple[int, ...]:
        return (spec.targets.size,)

    def statistics(self, labels: Numbers) -> dict[str, list[float]]:
        rows = labels.reshape(len(labels), -1)
        mean, deviation = rows.mean(0, np.float64), rows.std(0, np.float64)
        for name, centre, spread in zip(self.spec.class_names, mean, deviation, strict=True):
            if spread < max(_LEAST_STEPS * np.spacing(np.float32(abs(centre))), 1e-30):
                raise CapsjaxError(
                    f"The target {name!r} is {centre:g} for every training image, or too close to "
                    "that for float32. If it does vary, subtract an offset or change its unit."
                )
        return {"mean": mean.tolist(), "deviation": deviation.tolist()}

    def loss_targets(self, batch: Batch) -> Float[Array, "batch numbers"]:
        mean, deviation = self._scale()
        return (batch.targets.reshape(len(batch.targets), -1) - mean) / deviation

    def scores(self, output: Output, pixels: Array) -> Float[Array, "batch *numbers"]:
        mean, deviation = self._scale()
        values = mean + deviation * output.scores
        return values.reshape(values.shape[0], *self.spec.targets.shape)

    def metrics(
        self, labels: Numbers, predictions: Numbers, scores: Numbers
    ) -> Mapping[str, float]:
        """R² = 1 − Σ(y − ŷ)² / Σ(y − ȳ)², and the mean absolute and root mean squared errors.

        With several targets these are means over them, and each also gets its own, as in
        "mae_width".
        """
        rows = labels.reshape(len(labels), -1).astype(float)
        errors, variance = predictions.reshape(rows.shape) - rows, rows.var(0)
        squared = np.square(errors).mean(0)
        each = {
            "r2": 1 - squared / np.where(np.ptp(rows, axis=0) > 0, variance, np.nan),
            "mae": np.abs(errors).mean(0),
            "rmse": np.sqrt(squared),
        }
        figures = {figure: values.mean() for figure, values in each.items()}
        for at, name in enumerate(self.spec.class_names if rows.shape[1] > 1 else ()):
            figures |= {f"{figure}_{name}": values[at] for figure, values in each.items()}
        return figures

    def _scale(self) -> Float[np.ndarray, "2 1 numbers"]:
        return np.array([[self.spec.statistics[x]] for x in ("mean", "deviation")], np.float32)
