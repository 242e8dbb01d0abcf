"""Whether the trials or folds of one search can be compared or averaged."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from capsjax.errors import CapsjaxError, first_few
from capsjax.runs.examples import Examples
from capsjax.runs.record import SUMMARY, Record
from capsjax.runs.storage import read_json


def check_same_validation(trials: Sequence[Path]) -> None:
    """Starting weights keep the images that they were trained on out of the validation split."""
    known = {trial: x for trial in trials if (x := Examples.read(trial))}
    for (one, own), (other, theirs) in itertools.pairwise(known.items()):
        if np.array_equal(own.inherited.hashes, theirs.inherited.hashes):
            continue
        counts = {read_json(x / SUMMARY)["validation_examples"] for x in (one, other)}
        are_alike = own.validation.formats == theirs.validation.formats  # or the hashes all differ
        is_same = np.array_equal(own.validation.hashes, theirs.validation.hashes)
        if len(counts) > 1 or (are_alike and not is_same):
            raise CapsjaxError(
                f"{one.name} and {other.name} are scored on different validation images, since "
                "the starting weights were trained on some of this data. Use --vary for them."
            )


def check_same_measure(trials: Sequence[Path]) -> None:
    records = [*map(Record.read, trials)]
    losses = {record.resolved_config.train.loss for record in records}
    if len(losses) > 1 and records[0].deciding_figure[0] == "loss":
        raise CapsjaxError(
            "The trials have different losses, whose values cannot be compared. Give the task "
            "`goals`, or use --vary for them."
        )


def check_older_trials(trials: Sequence[Path]) -> None:
    """Format 1 found fewer groups, and so may have held out other images than later trials."""
    for old, new in itertools.product(*_by_format(trials)):
        if (one := Examples.read(old)) and (other := Examples.read(new)):
            counts = {read_json(x / SUMMARY)["validation_examples"] for x in (old, new)}
            shared = np.isin(one.validation.hashes, other.validation.hashes).sum()
            # Arrays of different sizes have no hash in common, and so tell nothing.
            if len(counts) > 1 or 0 < shared < min(counts):
                raise _older(trials, "held out other images")


def check_older_folds(folds: Sequence[Path]) -> None:
    """Format 1 had other defaults, and may have drawn folds that overlap the later ones."""
    for pair in itertools.product(*_by_format(folds)):
        records = map(Record.read, pair)
        old, new = ((x.resolved_config.train.loss, x.resolved.get("class_layer")) for x in records)
        if old != new:
            raise _older(folds, "had other defaults")
        if (one := Examples.read(pair[0])) and (other := Examples.read(pair[1])):
            trained = (other.train | other.validation).hashes
            if not np.isin(one.test.hashes, trained).all():
                raise _older(folds, "read or divided the images in another way")


def _by_format(runs: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    older = [run for run in runs if Record.read(run).first_format == 1]
    return older, [run for run in runs if run not in older]


def _older(runs: Sequence[Path], how: str) -> CapsjaxError:
    return CapsjaxError(
        f"An earlier release, which {how}, trained {first_few(_by_format(runs)[0])}. Move those "
        "runs away and repeat the original command, so that all are trained alike."
    )
