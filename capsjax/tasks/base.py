"""The base class of every task, which defines the loss, the prediction and the metrics."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Array, Float, Int

from capsjax.config.schema import CLASS_TASKS, OWN
from capsjax.errors import CapsjaxError
from capsjax.models import Output, Spec
from capsjax.tasks.batch import Batch, Targets
from capsjax.tasks.calibration import Calibration
from capsjax.tasks.evaluation import Evaluation, Figures

Loss = Callable[[Output, Targets], Float[Array, " batch"]]

_TAKEN = {"accuracy", "balanced_accuracy", "examples", "interval", "loss", "per_class"}


class BaseTask:
    """A task whose targets are any arrays. Override `loss` and `metrics`, and set `goals`.

    Attributes:
        kind: what the data's targets are read as.
        goals: the metrics that may choose a checkpoint or a trial, with 1 if higher is better and
            -1 if lower is. The first is the default. With none, the loss chooses.
        suitable_losses: the built-in losses that fit. The last is used if a routing's own does not.
        targets_survive_moves: whether a shifted image has the same target.
        result: the name of what `scores` gives, in an export.
        spec: describes the data, once the task is part of a run.
    """

    kind: str = OWN
    goals: Mapping[str, int] = {}
    suitable_losses: Sequence[str] = ("absolute_error", "squared_error")
    targets_survive_moves = False
    result = "scores"
    spec: Spec

    def output_shape(self, spec: Spec) -> tuple[int, ...] | None:
        """The shape of the network's `scores` for one image; None for a 0-to-1 score per class."""
        if not spec.targets.size:
            raise CapsjaxError(f"Without targets, {type(self).__name__} needs an output_shape.")
        return spec.targets.shape

    def loss(self, output: Output, labels: Targets, default: Loss) -> Float[Array, " batch"]:
        """Each example's loss. `default(output, labels)` is the one that the config names.

        An override may take a further argument, `context`, and may also return a dict to log.
        """
        return default(output, labels)

    def predict(self, scores: Float[Array, "batch ..."]) -> Array:
        return scores

    def metrics(self, labels: Any, predictions: Any, scores: Any) -> Mapping[str, float]:
        """A whole split's metrics by name, from NumPy arrays."""
        return {}

    def for_spec(self, spec: Spec) -> Self:
        task = copy.copy(self)
        object.__setattr__(task, "spec", spec)  # a user's may be a frozen dataclass
        return task

    def loss_targets(self, batch: Batch) -> Targets:
        """The targets that the loss compares the network's output with."""
        return batch.targets

    def scores(self, output: Output, pixels: Array) -> Float[Array, "batch ..."]:
        """The part of each image's output that `predict`, the metrics and an export use."""
        return output.scores

    def further_results(self, output: Output) -> dict[str, Array]:
        """Extra outputs by name, which only `predict` and an export return."""
        return {}

    def batch_figures(self, output: Output, batch: Batch) -> dict[str, Float[Array, ""]]:
        """What a training step logs beside its loss."""
        return {}

    def statistics(self, labels: Any) -> dict[str, list[float]]:
        """Statistics of the training targets, which the run stores as `spec.statistics`."""
        return {}

    def choose_on_validation(self, labels: Any, scores: Any) -> dict[str, Any]:
        """Tunes `predict` on validation data, such as its thresholds. The run stores the JSON."""
        return {}

    def with_choices(self, chosen: Mapping[str, Any]) -> Self:
        """The task with the result of `choose_on_validation` applied. Other keys are ignored."""
        return self

    def calibration(self, scores: Any, labels: Any) -> Calibration | None:
        """Fits a map from scores to probabilities. None if the task has no probabilities."""
        return None

    def strata(self, labels: Any) -> Int[np.ndarray, " images"]:
        """A stratum for each example, so that a sample can draw on all strata evenly."""
        return np.zeros(len(labels), int)

    def conform_labels(self, labels: Any, classes: int) -> Any:
        """Converts another dataset's targets to the shape of the run's own."""
        if labels.size != len(labels) * self.spec.targets.size:
            raise CapsjaxError(
                f"The run's targets have the shape {self.spec.targets.shape}, and these have "
                f"{labels.shape[1:]}."
            )
        return labels.reshape(len(labels), *self.spec.targets.shape)

    def decide(self, scores: np.ndarray) -> np.ndarray:
        """`predict`, on the host."""
        return np.asarray(self.predict(scores))  # pyright: ignore[reportArgumentType]

    def evaluate(
        self, class_names: Sequence[str], labels: Any, scores: np.ndarray
    ) -> Figures | Evaluation:
        return Figures(len(labels), self._checked_metrics(labels, self.decide(scores), scores))

    def summary(self, validation: Any, test: Any) -> dict[str, Any]:
        """The task's part of `summary.json`, from the evaluations of the splits that exist."""
        splits = {"validation": validation, "test": test}
        found = {split: each.metrics for split, each in splits.items() if each}
        names = list(dict.fromkeys(name for figures in found.values() for name in figures))
        values = {f"{split}_{name}": x for split in found for name, x in found[split].items()}
        return values | {"metrics": names} if names else {}

    def _checked_metrics(self, labels: Any, predictions: Any, scores: Any) -> dict[str, float]:
        figures = self.metrics(labels, predictions, scores)
        taken = _TAKEN if self.kind in CLASS_TASKS else {"examples", "loss"}
        if not isinstance(figures, Mapping) or not all(
            isinstance(name, str) and name not in taken and _is_number(value)
            for name, value in figures.items()
        ):
            raise CapsjaxError(
                f"{type(self).__name__}.metrics must return a dict of numbers, under names other "
                f"than {', '.join(sorted(taken))}."
            )
        # A NaN marks a metric that is undefined on this split. JSON has no NaN, so drop it.
        return {name: float(value) for name, value in figures.items() if math.isfinite(value)}


def _is_number(value: object) -> bool:
    return np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuf"  # pyright: ignore[reportArgumentType]
