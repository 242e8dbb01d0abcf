"""Cross-validation: a run for each fold, and the mean of their figures."""

import dataclasses
import logging
import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

from capsjax.config import Config
from capsjax.config.overrides import override
from capsjax.config.validation import flatten
from capsjax.errors import CapsjaxError
from capsjax.recipe.defaults import BY_DATA
from capsjax.runs.record import RECORD, SUMMARY, Record
from capsjax.runs.storage import check_ours, json_keys, write_json
from capsjax.tabular import text_table

logger = logging.getLogger(__name__)

Summary = dict[str, Any]


def cross_validate(
    config: Config, folder: Path, train: Callable[[Config, Path], Summary]
) -> Summary:
    """Trains what is missing of `fold_0`, `fold_1` and so on. Each is a run like any other."""
    if (folder / RECORD).exists():
        raise CapsjaxError(
            f"{folder} holds a single run. For data.folds, choose another --workdir."
        )
    check_ours(folder / SUMMARY, lambda content: "folds" in json_keys(content), "--workdir")
    runs = []
    for fold in range(folds := config.data.folds or 0):
        logger.info("Run %d of %d: fold_%d", fold + 1, folds, fold)
        data = dataclasses.replace(config.data, fold=fold)
        runs.append(train(dataclasses.replace(config, data=data), folder / f"fold_{fold}"))
        if fold == 0:  # whose reading of the classes holds for all, since they are averaged
            first = flatten(Record.read(folder / "fold_0").resolved_config)
            config = override(config, {key: first[key] for key in BY_DATA})

    summary: Summary = {"folds": folds, "test_examples": sum(x["test_examples"] for x in runs)}
    rows = []
    for name in ("accuracy", "balanced_accuracy", *runs[0].get("metrics", ())):
        # A figure that a fold leaves undefined has no fair mean.
        if None not in (values := [run.get(f"test_{name}") for run in runs]):
            mean, (low, high) = statistics.mean(values), interval(values)  # pyright: ignore[reportArgumentType]
            key = f"test_{name}"
            summary |= {key: mean, f"{key}_interval": [low, high], f"{key}_by_fold": values}
            rows.append([name, f"{mean:.4f}", f"{low:.4f} to {high:.4f}"])
    if jax.process_index() == 0:
        write_json(folder / SUMMARY, summary)
    table = text_table(["", "mean", "95% interval"], rows)
    logger.info("The held-out pictures of %d folds:\n%s", folds, table)
    return summary


def interval(values: Sequence[float]) -> tuple[float, float]:
    """Student's 95% interval, widened since the folds share training data (Nadeau and Bengio 2003).

    That of a share, whose values all lie from 0 to 1, is cut there.
    """
    from scipy import stats

    folds, mean = len(values), statistics.mean(values)
    error = statistics.stdev(values) * math.sqrt(1 / folds + 1 / (folds - 1))
    radius = float(stats.t.ppf(0.975, folds - 1)) * error
    least, most = (0.0, 1.0) if min(values) >= 0 and max(values) <= 1 else (-math.inf, math.inf)
    return max(least, mean - radius), min(most, mean + radius)
