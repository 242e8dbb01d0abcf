"""How well predictions match their targets."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from capsjax.data.labels import Labels
from capsjax.tabular import text_table
from capsjax.tasks.calibration import Calibration, Scores, calibration_error


def figure_format(name: str) -> str:
    return ".2%" if name.endswith("accuracy") else ".4f" if name.endswith("loss") else "#.4g"


def figure_range(name: str, *, is_share: bool) -> tuple[float, float]:
    """The bounds that a confidence interval of the metric is clipped to."""
    kind = name.removeprefix("test_").removeprefix("validation_").partition("_")[0]
    ranges = {"r2": (-math.inf, 1.0)} | dict.fromkeys(("mae", "rmse", "mse"), (0.0, math.inf))
    ranges |= dict.fromkeys(("dice", "iou", "auc", "accuracy"), (0.0, 1.0))
    return (0.0, 1.0) if is_share else ranges.get(kind, (-math.inf, math.inf))


@dataclasses.dataclass(frozen=True)
class Figures:
    """A task's `metrics` on a set of `examples` images. Each metric is also an attribute."""

    examples: int
    metrics: Mapping[str, float]

    def __getattr__(self, name: str) -> float:
        if name not in vars(self).get("metrics", ()):
            raise AttributeError(f"This task has no figure {name!r}: see `metrics`.")
        return self.metrics[name]

    @property
    def figures(self) -> Mapping[str, float]:
        """The metrics that a task's goals may name."""
        return self.metrics

    logged = figures

    @property
    def warning(self) -> str | None:
        return None

    def calibrated(self, calibration: Calibration | None, labels: Any, scores: Scores) -> Self:
        return self

    def to_json(self) -> dict[str, Any]:
        return {"examples": self.examples, **self.metrics}

    def __str__(self) -> str:
        rows = [[name, f"{value:.4g}"] for name, value in self.metrics.items()]
        return f"{text_table(['figure', 'value'], rows)}\nOn {self.examples:,} images."


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The results on one labelled set, with every image counted once. `metrics` are the task's."""

    class_names: tuple[str, ...]
    confusion: Int[np.ndarray, "labels predictions"]
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    calibration_error: float | None = dataclasses.field(default=None, kw_only=True)

    _ACCURACY, _OF_A_CLASS, _CLASS_MEAN = "Accuracy", "accuracy", "balanced accuracy"

    @classmethod
    def of(
        cls,
        class_names: Sequence[str],
        labels: Int[np.ndarray, " images"],
        predictions: Int[np.ndarray, " images"],
        metrics: Mapping[str, float] | None = None,
    ) -> Self:
        confusion = np.zeros((len(class_names),) * 2, np.int64)
        np.add.at(confusion, (labels, predictions), 1)
        return cls(tuple(class_names), confusion, metrics or {})

    def calibrated(self, calibration: Calibration | None, labels: Labels, scores: Scores) -> Self:
        """This evaluation with the calibration error of `calibration`, if there is one."""
        error = calibration and calibration_error(np.asarray(calibration(scores)), labels)
        return dataclasses.replace(self, calibration_error=error)

    @property
    def examples(self) -> int:
        return int(self.confusion.sum())

    @property
    def right(self) -> int:
        return int(self.confusion.trace())

    @property
    def class_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """For each class, how many images have it, and how many of those are predicted as it."""
        return self.confusion.sum(1), self.confusion.diagonal()

    @property
    def only_prediction(self) -> str | None:
        """The class predicted for every image, if there is one although the labels differ."""
        predicted = np.flatnonzero(self.confusion.sum(0))
        is_constant = len(predicted) == 1 and len(self.per_class) > 1
        return self.class_names[predicted[0]] if is_constant else None

    @property
    def accuracy(self) -> float:
        return self.right / self.examples

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval for the accuracy, which takes the images to be independent."""
        from scipy.stats import binomtest  # slow to import, and `predict` has no use for it

        test = binomtest(self.right, self.examples)
        low, high = test.proportion_ci(method="wilson")
        return float(low), float(high)

    @property
    def per_class(self) -> dict[str, dict[str, Any]]:
        """Each class's `examples` and `accuracy`. Classes without an image are left out."""
        rows = zip(self.class_names, *self.class_counts, strict=True)
        return {
            name: {"examples": int(total), "accuracy": float(right / total)}
            for name, total, right in rows
            if total
        }

    @property
    def balanced_accuracy(self) -> float:
        """The mean of the classes' accuracies."""
        return float(np.mean([row["accuracy"] for row in self.per_class.values()] or [0]))

    @property
    def positive(self) -> str | None:
        """The class whose recall is the sensitivity."""
        return self.class_names[1] if {"sensitivity", "specificity"} & self.metrics.keys() else None

    @property
    def logged(self) -> dict[str, float]:
        return {"accuracy": self.accuracy, **self.metrics}

    @property
    def figures(self) -> dict[str, float]:
        return self.logged | {"balanced_accuracy": self.balanced_accuracy}

    @property
    def warning(self) -> str | None:
        return self.only_prediction and (
            f"The network predicts one class, {self.only_prediction!r}, for every image. Train for "
            "longer or lower train.learning_rate; if that class is far the largest, leave "
            "data.balanced unset."
        )

    def to_json(self) -> dict[str, Any]:
        names = ("accuracy", "interval", "balanced_accuracy", "examples", "per_class")
        return {x: getattr(self, x) for x in (*names, "calibration_error")} | dict(self.metrics)

    def __str__(self) -> str:
        rows = [[name, x["examples"], f"{x['accuracy']:.2%}"] for name, x in self.per_class.items()]
        low, high = self.interval
        further = ", ".join(f"{name} {value:.4f}" for name, value in self.metrics.items())
        further += f" (the positive class is {self.positive!r})" if self.positive else ""
        if self.calibration_error is not None:
            further += f"{further and '; '}calibration error {self.calibration_error:.3f}"
        mean = f"; {self._CLASS_MEAN} {self.balanced_accuracy:.2%}" if rows else ""
        return (
            f"{text_table(['class', 'images', self._OF_A_CLASS], rows)}\n"
            f"{self._ACCURACY} {self.accuracy:.2%} on {self.examples:,} images (95% interval "
            f"{low:.2%} to {high:.2%}){mean}."
        ) + (further and f"\n{further}.")


def roc_auc(
    values: Float[np.ndarray, " images"], is_positive: Bool[np.ndarray, " images"]
) -> float:
    """The chance that a positive has a higher value than a negative, with ties as half.

    scikit-learn's version, run for every class, is too slow beside a GPU epoch of GTSRB.
    """
    negatives, positives = np.sort(values[~is_positive]), values[is_positive]
    below, up_to = (negatives.searchsorted(positives, side) for side in ("left", "right"))
    return np.mean(below + up_to) / (2 * len(negatives))
