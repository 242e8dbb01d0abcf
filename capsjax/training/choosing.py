"""`train.choose`: trials of a few recipes, of which validation data picks the run.

A frozen backbone serves photographs. Small, aligned pictures such as signs are unlike those that it
has learned, and a small network from scratch may do far better on them.
"""

import contextlib
import dataclasses
import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from capsjax.config import Config
from capsjax.config.overrides import override
from capsjax.config.schema import AugmentConfig
from capsjax.config.validation import flatten
from capsjax.errors import CapsjaxError
from capsjax.recipe.own_parts import OwnParts
from capsjax.runs.checkpoints import CHECKPOINTS
from capsjax.runs.examples import EXAMPLES, Examples
from capsjax.runs.lock import RunLock
from capsjax.runs.metrics import read_metrics
from capsjax.runs.record import RECORD, SUMMARY, Record
from capsjax.runs.storage import read_json, replace_files, writing
from capsjax.tabular import text_table
from capsjax.training.devices import Devices
from capsjax.training.resuming import stored_record
from capsjax.training.transfer import has_checkpoints

logger = logging.getLogger(__name__)

TRIALS = "trials"
FROZEN, MIRRORED, FROM_SCRATCH = "frozen", "mirrored", "from_scratch"

_LEAST_VALIDATION_PICTURES = 30
_GOOD_ACCURACY = 0.9  # from which on a small network has no hope against the backbone

_CHANGES = AugmentConfig(
    rotation=12.0, zoom=0.15, shift=0.1, shear=0.1, gamma=0.3, saturation=0.3, erase=0.35
)
_SMALL_NETWORK = {
    "data.image_size": 40,
    "data.crop_size": 32,
    "data.normalize": "local",
    "data.augment": dataclasses.asdict(_CHANGES),
    "model.backbone": "convnet",
    "model.width": 24,
    "model.pretrained": "",
    "model.freeze_backbone": False,
    "model.capsules": 8,
    "train.init_from": "",
    "train.views": None,
    "train.optimizer": "muon",
    "train.learning_rate": 0.012,
    "train.weight_decay": 0.1,
    "train.batch_size": 48,
    "train.accumulate": 1,
    "train.min_epoch_steps": 170,
}


class Trial(NamedTuple):
    """A recipe's figures on validation data, at its best checkpoint."""

    accuracy: float
    loss: float | None


def is_choosing(config: Config) -> bool:
    return config.train.choose and config.model.freeze_backbone


def without_choice(config: Config, reason: str) -> Config:
    """The frozen recipe alone, for runs that must all have the same one."""
    if not is_choosing(config):
        return config
    logger.info("%s, so all keep the frozen backbone, without mirroring.", reason)
    return recipes(config)[FROZEN]


def recipes(config: Config) -> dict[str, Config]:
    """By name. `data.augment.flip` allows mirroring, and does not demand it."""
    given = override(config, {"train.choose": False})
    frozen = override(given, {"data.augment.flip": False, "model.test_flip": False})
    options = {name: x for name, x in given.model.routing_options.items() if name != "gain"}
    small = override(frozen, flatten(_SMALL_NETWORK) | {"model.routing_options": options})
    return {FROZEN: frozen, FROM_SCRATCH: small} | ({} if given == frozen else {MIRRORED: given})


def train_the_best(
    config: Config, folder: Path, own: OwnParts, run: Callable[..., dict[str, Any]]
) -> dict[str, Any]:
    """Each trial is a run in `folder/trials`. The best moves up, and the rest are removed."""
    named, trials = recipes(config), folder / TRIALS
    stored = _stored_recipe(named, folder, own)
    if (folder / SUMMARY).exists() or (has_checkpoints(folder) and not trials.exists()):
        former = read_json(folder / SUMMARY) if (folder / SUMMARY).exists() else {}
        notes = {key: former[key] for key in ("choice", "trials") if key in former}
        return run(stored, folder, notes=notes)
    for path in trials.glob("[!.]*") if not trials.is_file() else [trials]:
        if path.name not in (FROZEN, MIRRORED, FROM_SCRATCH):
            raise CapsjaxError(f"{path} is not a trial of capsjax's. Choose another --workdir.")

    new = [path for path in (trials, folder) if not path.exists()]
    try:
        notes = _choose(named, lambda name: run(named[name], trials / name, is_trial=True), trials)
    finally:
        for path in new:
            with contextlib.suppress(OSError):
                path.rmdir()  # only if a refused run has left it empty
    winner = read_json(trials / notes["choice"] / SUMMARY)
    notes |= {key: winner[key] for key in ("ended_by", "planned_steps") if key in winner}
    logger.info("The recipe %r becomes the run, which is now scored.", notes["choice"])
    devices = Devices()
    devices.on_primary(lambda: _move_up(trials / notes["choice"], folder))
    summary = run(named[notes["choice"]], folder, notes=notes)
    devices.on_primary(lambda: shutil.rmtree(trials, ignore_errors=True))
    return summary


def _choose(
    named: dict[str, Config], train: Callable[[str], dict[str, Any]], trials: Path
) -> dict[str, Any]:
    """Tries a recipe only where it could win."""
    tried: dict[str, Trial] = {}

    def trial(name: str) -> dict[str, Any]:
        logger.info("Trying the recipe %r.", name)
        summary = train(name)
        lines = (x for x in read_metrics(trials / name) if x["step"] == summary["checkpoint"])
        is_uneven = Record.read(trials / name).resolved_config.data.balanced
        accuracy = summary["validation_balanced_accuracy" if is_uneven else "validation_accuracy"]
        tried[name] = Trial(accuracy, next(lines, {}).get("validation_loss"))
        return summary

    choice, count = FROZEN, trial(FROZEN)["validation_examples"]
    if count < _LEAST_VALIDATION_PICTURES:
        logger.info(
            "%d validation pictures are too few to choose a recipe, which takes %d. The run keeps "
            "the frozen backbone, without mirroring. Raise data.validation_fraction to choose, or "
            "set data.folds=5 for a steadier accuracy.",
            count,
            _LEAST_VALIDATION_PICTURES,
        )
        return {"choice": choice, "trials": {}}
    frozen = tried[FROZEN]
    if frozen.accuracy < _GOOD_ACCURACY and not _has_own_splits(trials / FROZEN):
        trial(FROM_SCRATCH)
        choice = FROM_SCRATCH if tried[FROM_SCRATCH].accuracy > frozen.accuracy else FROZEN
    if choice == FROZEN and MIRRORED in named and frozen.accuracy < 1:
        trial(MIRRORED)
        accuracy, loss = tried[MIRRORED]
        if accuracy >= frozen.accuracy and (loss or 0) < (frozen.loss or 0):
            choice = MIRRORED
    rows = [[name, f"{x.accuracy:.2%}"] for name, x in tried.items()]
    table = text_table(["recipe", "validation accuracy"], rows)
    logger.info("%s\n%d validation pictures chose the recipe %r.", table, count, choice)
    return {"choice": choice, "trials": {name: x.accuracy for name, x in tried.items()}}


def _has_own_splits(trial: Path) -> bool:
    """A run that started from these very images holds out others than one from scratch would."""
    known = Examples.read(trial)
    return known is not None and np.isin(known.train.hashes, known.inherited.hashes).any().item()


def _stored_recipe(named: dict[str, Config], folder: Path, own: OwnParts) -> Config:
    """The recipe that the run in `folder` resumes with. If none fits, the first is refused."""
    refusals = []
    for recipe in named.values():
        try:
            stored_record(folder, recipe, own)
            return recipe
        except CapsjaxError as error:
            refusals.append(error)
    raise refusals[0]


def _move_up(trial: Path, folder: Path) -> None:
    """Copies all but the summary, so that the run has only its test split left to score."""
    with RunLock(folder), writing(folder):
        # First, as they make the folder a run's.
        replace_files({folder / name: (trial / name).read_bytes() for name in (RECORD, EXAMPLES)})
        shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)
        left_out = shutil.ignore_patterns(RECORD, EXAMPLES, SUMMARY, ".*", "*.lock")
        shutil.copytree(trial, folder, ignore=left_out, dirs_exist_ok=True)
