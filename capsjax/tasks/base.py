"""What every task says of its targets: the loss, the prediction and a split's figures."""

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
    """Any array as an image's target. Override `loss` and `metrics`, and name the `goals`.

    Attributes:
        kind: what the data's targets are read as.
        goals: the figures that may choose a checkpoint or a trial, with 1 where more is better and
            -1 where less is. The first is the default; without any, the loss chooses.
        suitable_losses: the last stands in where a routing's own loss does not suit the task.
        targets_survive_moves: whether a shifted image has the same target.
        result: the name of what `scores` gives, in an export.
        spec: the data, once the task is part of a run.
    """

    kind: str = OWN
    goals: Mapping[str, int] = {}
    suitable_losses: Sequence[str] = ("absolute_error", "squared_error")
    targets_survive_moves = False
    result = "scores"
    spec: Spec

    def output_shape(self, spec: Spec) -> tuple[int, ...] | None:
        """Of the network's `scores` for one image; None for one from 0 to 1 for each class."""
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
        """A whole split's figures by name, from NumPy arrays."""
        return {}

    def for_spec(self, spec: Spec) -> Self:
        task = copy.copy(self)
        object.__setattr__(task, "spec", spec)  # a user's may be a frozen dataclass
        return task

    def loss_targets(self, batch: Batch) -> Targets:
        """What a loss holds the network's output against."""
        return batch.targets

    def scores(self, output: Output, pixels: Array) -> Float[Array, "batch ..."]:
        """What is kept of each image's output: for `predict`, a split's figures and an export."""
        return output.scores

    def further_results(self, output: Output) -> dict[str, Array]:
        """What only `predict` and an export give."""
        return {}

    def batch_figures(self, output: Output, batch: Batch) -> dict[str, Float[Array, ""]]:
        """What a training step logs beside its loss."""
        return {}

    def statistics(self, labels: Any) -> dict[str, list[float]]:
        """What the run keeps of its training targets, and gives back in `spec.statistics`."""
        return {}

    def choose_on_validation(self, labels: Any, scores: Any) -> dict[str, Any]:
        """What validation data settles of `predict`, as JSON for the run to keep."""
        return {}

    def with_choices(self, chosen: Mapping[str, Any]) -> Self:
        """The task with what `choose_on_validation` gave, which may lie among other keys."""
        return self

    def calibration(self, scores: Any, labels: Any) -> Calibration | None:
        """From scores to probabilities, where they stand for any."""
        return None

    def strata(self, labels: Any) -> Int[np.ndarray, " images"]:
        """The kinds of example that a sample should draw on evenly."""
        return np.zeros(len(labels), int)

    def conform_labels(self, labels: Any, classes: int) -> Any:
        """Other data's targets in the form of the run's own."""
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
        """The task's part of `summary.json`, from the evaluations of the splits that there are."""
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
        # JSON has no NaN, which stands for a figure that this split leaves undefined.
        return {name: float(value) for name, value in figures.items() if math.isfinite(value)}


def _is_number(value: object) -> bool:
    return np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iuf"  # pyright: ignore[reportArgumentType]
