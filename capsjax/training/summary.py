"""A run's last act: choose its checkpoint on validation data, then score that once on the test."""

import functools
import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from capsjax.data import Dataset, Split
from capsjax.runs.calibration_file import read_calibration
from capsjax.runs.checkpoints import Checkpoints, NoCheckpoint
from capsjax.tasks.calibration import Calibration
from capsjax.tasks.evaluation import Evaluation
from capsjax.training.devices import Devices
from capsjax.training.feed import Feed
from capsjax.training.loop import Loop

logger = logging.getLogger(__name__)


def results(
    loop: Loop, feed: Feed, devices: Devices, dataset: Dataset, checkpoints: Checkpoints
) -> tuple[dict[str, Any], Calibration | None]:
    """The part of `summary.json` that says how training went, and the run's calibration."""
    step, weights, scores = loop.step, loop.state.scored_weights, dict(loop.scores)

    def score(name: str) -> Evaluation | None:
        if (split := getattr(dataset, name)) is None:
            return None
        if name not in scores:
            watch = functools.partial(_with_bar, name)
            scores[name] = feed.score(weights, split, watch, scores.get("validation"))
        return scores[name].evaluation

    why = "the last"
    if score("validation") is not None:
        best, why = loop.best_with(scores["validation"])["step"], "the best on validation data"
        try:
            if best != step:
                chosen = checkpoints.restore([best], with_optimizer=False)
                step, weights, scores = best, devices.replicate(chosen.weights), {}
        except NoCheckpoint:
            why = f"the last, as checkpoint {best}, the best on validation data, is corrupt"
    validation, test = score("validation"), score("test")
    # One that these weights have is either the user's own, or what a new fit would give.
    calibration = read_calibration(
        checkpoints.folder, step, exclusive=dataset.train.labels.ndim == 1
    )
    if calibration is None and dataset.validation is not None:
        calibration = Calibration.fit(scores["validation"].scores, dataset.validation.labels[:])
    if test is not None and dataset.test is not None:
        test = test.calibrated(calibration, dataset.test.labels[:], scores["test"].scores)
    if (shown := test or validation) is not None:
        name = "test" if test else "validation"
        logger.info("The %s split, with the weights of step %d (%s):\n%s", name, step, why, shown)
        _warn_of_collapse(shown)
    else:
        _warn_of_collapse(_on_training_sample(feed, dataset, weights))
    return {
        "checkpoint": step,
        "validation_accuracy": validation and validation.accuracy,
        "validation_balanced_accuracy": validation and validation.balanced_accuracy,
        "test_accuracy": test and test.accuracy,
        "test_balanced_accuracy": test and test.balanced_accuracy,
        "test_calibration_error": test and test.calibration_error,
        **_metrics(validation=validation, test=test),
        **(scores["validation"].chosen if validation else {}),
        "seconds_per_step": loop.progress.seconds_per_step,
        "train_seconds": loop.progress.seconds,
        "test_per_class": test and test.per_class,
    }, calibration


def _metrics(**splits: Evaluation | None) -> dict[str, Any]:
    """The task's figures, such as "test_kappa", and under "metrics" their names."""
    found = {split: each.metrics for split, each in splits.items() if each and each.metrics}
    names = list(dict.fromkeys(name for figures in found.values() for name in figures))
    values = {f"{split}_{name}": x for split in found for name, x in found[split].items()}
    if positive := next((x.positive for x in splits.values() if x and x.positive), None):
        values = values | {"positive_class": positive}
    return values | {"metrics": names} if names else {}


def _with_bar(name: str, batches: Iterable[int]) -> Iterable[int]:
    return tqdm(batches, desc=name, unit="batch", leave=False, delay=2, disable=None)


def _on_training_sample(feed: Feed, dataset: Dataset, weights: Any) -> Evaluation:
    train = dataset.train
    rows = np.unique(np.linspace(0, len(train) - 1, 256).astype(int))
    sample = Split(train.images[rows], train.labels[rows])
    return feed.score(weights, sample).evaluation


def _warn_of_collapse(evaluation: Evaluation) -> None:
    if evaluation.only_prediction is not None:
        logger.warning(
            "The network predicts one class, %r, for every image. Train for longer or lower "
            "train.learning_rate; if that class is far the largest, leave data.balanced unset.",
            evaluation.only_prediction,
        )
