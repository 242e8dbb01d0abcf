"""Where a run starts: from its own checkpoint, from other weights, or from nothing."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from capsjax.config import Config
from capsjax.config.validation import flatten
from capsjax.data import Dataset, load_dataset
from capsjax.data.seen import Seen
from capsjax.data.source import Request
from capsjax.errors import CapsjaxError
from capsjax.importing import is_import
from capsjax.models.network import check_model
from capsjax.models.pretrained import check_pretrained, load_pretrained
from capsjax.paths import local_path
from capsjax.recipe.defaults import BY_DATA, check_network_suits, defaults_of
from capsjax.recipe.own_parts import OwnParts
from capsjax.runs.checkpoints import CHECKPOINTS, Checkpoint, Checkpoints
from capsjax.runs.examples import inherited_by, run_dataset
from capsjax.runs.identity import changed_settings, is_same_code
from capsjax.runs.metrics import METRICS
from capsjax.runs.record import RECORD, SUMMARY, Record
from capsjax.training.fine_tuning_data import dataset_after
from capsjax.training.transfer import from_pretrained, from_run, starting_weights

_OWN_CONFIG = "To resume it as it was, give --workdir alone"


class OtherRun(CapsjaxError):
    """The folder holds a run that the command cannot resume."""


class Start(NamedTuple):
    """What a run starts from. At step 0, the checkpoint omits the randomly initialised weights."""

    record: Record
    dataset: Dataset
    checkpoint: Checkpoint
    inherited: Seen  # what the starting weights were trained on
    validated: Seen  # and validated on


def stored_record(folder: Path, config: Config, own: OwnParts) -> Record | None:
    """The record of the run that `config` resumes in `folder`; None if it saved no progress."""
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
    changed = changed_settings(record, config).items()
    if changes := [f"{key} ({before!r} then, {now!r} now)" for key, (before, now) in changed]:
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
        if (dataset := run_dataset(folder, stored, config.data, arrays)) is None:
            raise _refusal(folder, "the data's images, labels or splits have changed")
        checkpoints = Checkpoints(folder)
        checkpoint = checkpoints.restore(checkpoints.steps())
        # Format 1 has these only in its config, and the new config may leave them unset.
        lacking = (key for key in BY_DATA if key not in stored.resolved)
        resolved = stored.resolved | {key: flatten(stored.config)[key] for key in lacking}
        record = dataclasses.replace(stored, config=config, own=own.names, resolved=resolved)
        return Start(record, dataset, checkpoint, *inherited_by(folder, stored))

    resolved = defaults_of(config, has_own_network=own.network is not None)
    if own.network is None:
        check_model(config.model, config.data.network_sides)
        check_network_suits(config, own.task_name(config.train.task))
        check_pretrained(config.model)
    digest = starting_weights(config)  # fails before the data loads
    source = config.train.init_from and local_path(config.train.init_from, "train.init_from")
    task = own.task_name(config.train.task)
    if source:
        dataset, *earlier = dataset_after(source, Request.of(config.data, task), arrays)
    else:
        dataset, earlier = load_dataset(config.data, arrays, task=task), [Seen(), Seen()]
    record = Record.of(config, resolved, dataset, own)
    record, weights = dataclasses.replace(record, starting_weights=digest), {}
    if source:
        record, weights = from_run(record, source, own)
        # they are scaled by the other run's statistics
        if record.preprocessing.picture_format.is_raw:
            Record.read(source).preprocessing.check_scale(dataset.train.sample.images)
    elif config.model.pretrained:
        record, weights = from_pretrained(record, load_pretrained(config.model))
    return Start(record, dataset, Checkpoint(0, weights, {}, {}), *earlier)


def check_starting_weights(folder: Path, record: Record, config: Config) -> None:
    """Refuses a config that names other starting weights than the run's. They may have moved."""
    key = "train.init_from" if config.train.init_from else "model.pretrained"
    before, now = (flatten(each)[key] for each in (record.config, config))
    place = Path(now).expanduser()
    if not now or (now == before and not (record.starting_weights and place.is_dir())):
        return
    if not record.starting_weights:  # format 1 has only their name
        former = Path(before).expanduser()
        if not (place.is_dir() and (not former.exists() or former.samefile(place))):
            raise _refusal(folder, f"its {key} is {before}, not {now}. {_OWN_CONFIG}")
    elif starting_weights(config) != record.starting_weights:
        reason = f"it started from other weights than those that {key}={now} holds now"
        raise _refusal(folder, f"{reason}. {_OWN_CONFIG}")


def check_code(folder: Path, record: Record, code: dict[str, str]) -> None:
    if not is_same_code(record.code, code):
        names = [*record.imports.values(), record.config.train.loss]
        parts = [name for name in names if is_import(name)]
        parts += [f"the {part}" for part, name in record.own.items() if name not in parts]
        reason = f"your code ({', '.join(parts)}), or a constant that it uses, has changed"
        raise _refusal(folder, reason)


def _refusal(folder: Path, reason: str) -> OtherRun:
    return OtherRun(
        f"Cannot resume {folder}: {reason}. To start afresh, choose another --workdir; to "
        f"fine-tune these weights there, add --config.train.init_from={folder}."
    )
