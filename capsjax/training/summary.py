"""The end of a run: choose its checkpoint on validation data, then test that checkpoint once."""

import functools
import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from capsjax.data import Dataset
from capsjax.runs.calibration_file import read_calibration
from capsjax.runs.checkpoints import Checkpoints, NoCheckpoint
from capsjax.tasks import BaseTask
from capsjax.tasks.calibration import Calibration
from capsjax.tasks.evaluation import Evaluation, Figures
from capsjax.training.devices import Devices
from capsjax.training.feed import Feed
from capsjax.training.loop import Loop

logger = logging.getLogger(__name__)


def results(
    task: BaseTask,
    loop: Loop,
    feed: Feed,
    devices: Devices,
    dataset: Dataset,
    checkpoints: Checkpoints,
) -> tuple[dict[str, Any], Calibration | None, Any]:
    """The summary's figures, the run's calibration, and the weights that both belong to."""
    step, weights, scores = loop.step, loop.state.scored_weights, dict(loop.scores)

    def score(name: str) -> Evaluation | Figures | None:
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
    # Keep an existing calibration: it is either the user's own, or what a new fit would give.
    calibration = read_calibration(checkpoints.folder, step, exclusive=task.spec.most_labels == 1)
    if calibration is None and dataset.validation is not None:
        calibration = task.calibration(scores["validation"].scores, dataset.validation.labels[:])
    if test is not None and dataset.test is not None:
        test = test.calibrated(calibration, dataset.test.labels[:], scores["test"].scores)
    if (shown := test or validation) is not None:
        name = "test" if test else "validation"
        logger.info("The %s split, with the weights of step %d (%s):\n%s", name, step, why, shown)
    if warning := (shown or _on_training_sample(feed, dataset, weights)).warning:
        logger.warning("%s", warning)
    figures = {
        "checkpoint": step,
        **task.summary(validation, test),
        # A task without goals is compared by its loss, and trials break their ties by it.
        **{f"{x}_loss": y.loss for x, y in scores.items() if x == "validation" or not task.goals},
        **(scores["validation"].chosen if validation else {}),
        "seconds_per_step": loop.progress.seconds_per_step,
        "train_seconds": loop.progress.seconds,
    }
    return figures, calibration, weights


def _with_bar(name: str, batches: Iterable[int]) -> Iterable[int]:
    return tqdm(batches, desc=name, unit="batch", leave=False, delay=2, disable=None)


def _on_training_sample(feed: Feed, dataset: Dataset, weights: Any) -> Evaluation | Figures:
    train = dataset.train
    rows = np.unique(np.linspace(0, len(train) - 1, 256).astype(int))
    return feed.score(weights, train.take(rows)).evaluation
