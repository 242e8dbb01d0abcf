"""Where a run starts: from its own checkpoint, from other weights, or from nothing."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from capsjax.config import Config
from capsjax.config.validation import flatten
from capsjax.data import Dataset, load_dataset
from capsjax.data.loading import reload_dataset
from capsjax.errors import CapsjaxError
from capsjax.layers.methods import METHODS
from capsjax.models.network import check_model
from capsjax.models.pretrained import check_pretrained, load_pretrained
from capsjax.paths import local_path
from capsjax.recipe.defaults import defaults_of
from capsjax.recipe.own_parts import OwnParts
from capsjax.runs.checkpoints import CHECKPOINTS, Arrays, Checkpoint, Checkpoints
from capsjax.runs.metrics import METRICS
from capsjax.runs.record import RECORD, SUMMARY, Record
from capsjax.training.transfer import from_pretrained, from_run

_DATA_PATHS = {
    "data.source",
    "data.raw_dir",
    "data.image_dir",
}  # the fingerprint stands for their content
_FREE_KEYS = {
    *("train.epochs", "train.max_steps", "train.target_accuracy"),
    *("train.log_every", "train.log_test", "train.checkpoint_every"),
    *_DATA_PATHS,
}
_STARTING_POINTS = {"model.pretrained", "train.init_from"}  # may move, but not come or go
PATH_KEYS = _DATA_PATHS | _STARTING_POINTS
_OWN_CONFIG = "To resume it as it was, give --workdir alone"


class Start(NamedTuple):
    """At step 0, the checkpoint holds only the weights that do not start at random."""

    record: Record
    dataset: Dataset
    checkpoint: Checkpoint


def stored_record(folder: Path, config: Config, own: OwnParts) -> Record | None:
    """The record of the run that `config` resumes in `folder`; None if there is nothing to lose."""
    if folder.exists() and not folder.is_dir():
        raise CapsjaxError(f"The work folder {folder} is a file. Choose another --workdir.")
    if not (folder / RECORD).exists():
        if found := [name for name in (CHECKPOINTS, METRICS, SUMMARY) if (folder / name).exists()]:
            raise CapsjaxError(
                f"{folder} holds {found[0]} but no {RECORD}, so it is not a run that can be "
                "resumed. Choose another --workdir."
            )
        return None
    record = Record.read(folder)
    if not Checkpoints(folder).steps() and not (folder / SUMMARY).exists():
        return None
    for part in sorted(record.own.keys() ^ own.names.keys()):
        was = (
            f"its own {part}: pass that"
            if part in record.own
            else f"no {part} of yours: leave it out"
        )
        raise _refusal(folder, f"capsjax.train was given {was}")
    for part, name in own.names.items():
        if name.rpartition(":")[2] != record.own[part].rpartition(":")[2]:  # its module may move
            raise _refusal(folder, f"its {part} is {record.own[part]}, not {name}")
    before, now = flatten(record.config), flatten(config)
    changes = [
        f"{key} ({before[key]!r} then, {now[key]!r} now)"
        for key in now
        if before[key] != now[key] and not _may_change(key, record.config, config)
    ]
    if changes:
        raise _refusal(folder, f"its config differs in {', '.join(changes)}. {_OWN_CONFIG}")
    spans_the_run = config.train.schedule == "one_cycle" and own.optimizer is None
    if record.config.train.epochs != config.train.epochs and spans_the_run:
        raise _refusal(
            folder,
            f"its one_cycle schedule spans {record.config.train.epochs} epochs, so train.epochs "
            f"cannot become {config.train.epochs}. {_OWN_CONFIG}",
        )
    return record


def find_start(folder: Path, config: Config, arrays: Any, own: OwnParts) -> Start:
    """Reads the folder and the data, and changes nothing in the folder."""
    if (stored := stored_record(folder, config, own)) is not None:
        if (dataset := reload_dataset(config.data, arrays, stored.fingerprint)) is None:
            raise _refusal(folder, "the data's pictures, labels or splits have changed")
        checkpoints = Checkpoints(folder)
        checkpoint = checkpoints.restore(checkpoints.steps())
        resolved = stored.resolved or defaults_of(config)
        record = dataclasses.replace(stored, config=config, resolved=resolved, own=own.names)
        return Start(record, dataset, checkpoint)

    resolved = defaults_of(config, has_own_network=own.network is not None)
    if own.network is None:
        check_model(config.model, config.data.network_sides)
        if not config.train.init_from:
            check_pretrained(config.model)
    source = config.train.init_from and local_path(config.train.init_from, "train.init_from")
    if source:
        Record.read(source)  # which refuses a wrong folder before the data is read
    pretrained = load_pretrained(config.model) if config.model.pretrained and not source else None
    dataset = load_dataset(config.data, arrays)
    record = Record.of(config, resolved, dataset, own)
    weights: Arrays = {}
    if source:
        record, weights = from_run(record, source, own)
    elif pretrained:
        record, weights = from_pretrained(record, pretrained)
    return Start(record, dataset, Checkpoint(0, weights, {}, {}))


def _may_change(key: str, before: Config, now: Config) -> bool:
    if key == "model.routing_options" and now.model.routing in METHODS:
        # Every path computes the same function.
        former, latter = ({**each.model.routing_options, "path": None} for each in (before, now))
        return former == latter
    return key in _FREE_KEYS or (
        key in _STARTING_POINTS and all(flatten(config)[key] for config in (before, now))
    )


def _refusal(folder: Path, reason: str) -> CapsjaxError:
    return CapsjaxError(
        f"Cannot resume {folder}: {reason}. To start afresh, choose another --workdir; to "
        f"fine-tune these weights there, add --config.train.init_from={folder}."
    )
