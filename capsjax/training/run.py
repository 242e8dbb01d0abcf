"""One run: from a config to a finished run folder."""

import dataclasses
import functools
import logging
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from capsjax.config import Config
from capsjax.config.overrides import override
from capsjax.config.schema import SEGMENTATION
from capsjax.config.validation import check_limits, flatten, settings
from capsjax.console import in_units
from capsjax.data import BatchOrder, Dataset
from capsjax.data.dataset import SPLITS
from capsjax.data.images.finding import absolute, exists
from capsjax.data.named.names import NAMES
from capsjax.data.seen import Seen
from capsjax.errors import CapsjaxError
from capsjax.importing import name_of
from capsjax.recipe.augmenting import checked
from capsjax.recipe.objectives import find_objective
from capsjax.recipe.optimizers import check_vote_weights
from capsjax.recipe.own_parts import OwnParts
from capsjax.recipe.relevance import check_used, idle_keys, warn_of_unscaled_votes, without
from capsjax.recipe.resolving import resolve
from capsjax.runs.calibration_file import check_room_for_calibration
from capsjax.runs.examples import EXAMPLES, Examples
from capsjax.runs.identity import DATA_PATHS, START_PATHS, code_of
from capsjax.runs.probe import PROBE, probe_of
from capsjax.runs.record import SUMMARY, Record
from capsjax.runs.storage import read_json
from capsjax.training import memory
from capsjax.training.case_feed import CaseFeed
from capsjax.training.cluster import compile_alike, explaining_lost_process
from capsjax.training.compiled import CompiledLearner
from capsjax.training.devices import Devices, use_compilation_cache, warn_of_emulated_type
from capsjax.training.features import FeatureCache, HeadLearner, views_of
from capsjax.training.feed import Feed, choose_feed
from capsjax.training.flops import multiply_adds
from capsjax.training.heap import reuse_memory_on_cpu
from capsjax.training.loop import TARGET, Loop
from capsjax.training.recorder import Progress, Recorder, state_from
from capsjax.training.resuming import check_code, check_starting_weights, find_start, stored_record
from capsjax.training.step import Learner
from capsjax.training.summary import results
from capsjax.training.transfer import with_backbone

logger = logging.getLogger(__name__)


class NoValidation(CapsjaxError):
    """A search has no validation data to choose on."""


def train_one(
    config: Config,
    folder: Path,
    *,
    data: Any,
    own: OwnParts,
    as_stored: bool = False,
    is_trial: bool = False,
    must_validate: bool = False,
    notes: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Trains or resumes a run. A trial leaves the test split unscored. `notes` go into the summary.

    If `notes` has "ended_by", the run has already stopped early, and is only evaluated.
    """
    own = own.with_task_of(config.train.task)
    config = with_backbone(_portable(config, has_arrays=data is not None), folder, own)
    stored = stored_record(folder, config, own)  # refuse before loading the data
    check_room_for_calibration(folder, "--workdir")
    check_limits(config, stored and stored.config)
    if not (stored and stored.first_format == 1):  # format 1 configs predate this check
        check_used(config, own.names, kept=settings(stored.config) if stored else {})
    if not stored:
        warn_of_unscaled_votes(config, own.names)
    config = without(config, idle_keys(config, own.names))  # record only the settings used
    if stored and not as_stored:
        check_starting_weights(folder, stored, config)
    if config.train.loss:
        find_objective(config.train.loss, 1)
    reuse_memory_on_cpu()
    compile_alike()
    devices = Devices()
    devices.check_batch(config.train)
    logger.info("Training on %s, in %s.", devices, folder)
    warn_of_emulated_type(config.train.dtype)

    recorder = Recorder(folder, devices)
    with explaining_lost_process(folder), recorder, memory.explaining_exhaustion():
        record, dataset, checkpoint, inherited, validated = find_start(folder, config, data, own)
        if config.train.target_accuracy and dataset.validation is None:
            raise CapsjaxError(f"{TARGET} needs validation data: raise data.validation_fraction.")
        if must_validate and dataset.validation is None:
            raise NoValidation(
                "Trials are compared on validation data, and there is none: raise "
                "data.validation_fraction, as in --config.data.validation_fraction=0.1."
            )
        _check_agreement(devices, record, checkpoint.step)
        order, compiled = prepare(record, dataset, devices, own)
        if not stored:
            is_muon = own.optimizer is None and config.train.optimizer == "muon"
            check_vote_weights(compiled.learner.blueprint.abstract, is_muon=is_muon)
        code = code_of(record, own, compiled.programs())
        check_code(folder, record, code)
        first_step = checkpoint.step
        last_step = _last_step(config, order.steps_per_epoch, first_step, folder)
        list_examples = functools.partial(
            _list_examples, folder, stored, dataset, inherited, validated
        )
        if stored and _has_finished(folder, first_step, last_step, config, own):
            logger.info("The run has already finished, at step %d.", first_step)
            devices.on_primary(list_examples)
            paths = {key: flatten(config)[key] for key in (*DATA_PATHS, *START_PATHS)}
            moved = override(stored.config, paths)
            devices.on_primary(lambda: dataclasses.replace(record, config=moved).write(folder))
            return read_json(folder / SUMMARY)

        record = dataclasses.replace(record, code=code)
        counts = {f"{name}_examples": len(getattr(dataset, name) or ()) for name in SPLITS}
        dataset = dataclasses.replace(dataset, test=None) if is_trial else dataset
        if isinstance(compiled.learner, HeadLearner):
            features = FeatureCache(compiled.learner, checkpoint.weights)
            dataset = features.dataset(dataset, views_of(config))
        feed, costs = _compiled(record, compiled, dataset, order, own)
        progress = Progress.of(checkpoint)
        state = state_from(checkpoint, compiled)
        loop = Loop(compiled, dataset, order, feed, recorder, state, progress)
        del checkpoint, state  # the host's copy of the weights
        devices.on_primary(list_examples)
        recorder.begin(record, first_step, progress)
        if first_step:
            logger.info("Resuming from step %d.", first_step)
        with feed:
            loop.run(first_step if "ended_by" in (notes or {}) else last_step)
        task = compiled.learner.recipe.task
        checkpoints = recorder.checkpoints
        figures, calibration, weights = results(task, loop, feed, devices, dataset, checkpoints)
        if record.imports.keys() - {"task"}:
            figures[PROBE] = probe_of(record, compiled.learner.blueprint, weights)
        summary = {
            "steps": loop.step,
            **({"ended_by": loop.ended_by, "planned_steps": last_step} if loop.ended_by else {}),
            "resumed_from": first_step or None,
            **costs,
            **counts,
            **figures,
            **(notes or {}),
        }
        recorder.finish(summary, calibration)
    return summary


def prepare(
    record: Record, dataset: Dataset, devices: Devices, own: OwnParts
) -> tuple[BatchOrder, CompiledLearner]:
    """The data's order and the run's functions, with nothing compiled or allocated yet."""
    config = record.resolved_config
    use_compilation_cache()
    views = [] if record.is_whole_network else views_of(config)
    labels, train = dataset.train.labels, config.train
    order = BatchOrder(
        np.concatenate([labels] * len(views)) if views else labels,
        train.batch_size,
        config.seed,
        bool(config.data.balanced),
        train.min_epoch_steps or 1,
    )
    blueprint, steps = record.blueprint(own), order.steps_per_epoch
    if own.augment is not None:
        own = dataclasses.replace(own, augment=checked(own.augment, record.spec))
    recipe = resolve(config, blueprint, steps, own, record.task(own))
    kind = HeadLearner if views else Learner
    learner = kind(config, record.preprocessing, blueprint, steps, recipe=recipe)
    return order, CompiledLearner(learner, devices, record.spec)


def _portable(config: Config, *, has_arrays: bool) -> Config:
    """Makes the data's paths absolute, so that the run finds them from any directory."""

    source, raw_dir = "" if has_arrays else config.data.source, config.data.raw_dir
    is_path = source and source not in NAMES and exists(absolute(source))
    data = dataclasses.replace(
        config.data,
        source=str(absolute(source)) if is_path else source,
        raw_dir=raw_dir and str(absolute(raw_dir)),
        image_dir=config.data.image_dir and str(absolute(config.data.image_dir)),
    )
    return dataclasses.replace(config, data=data)


def _check_agreement(devices: Devices, record: Record, step: int) -> None:
    paths = (*DATA_PATHS, *START_PATHS)
    values = {key: x for key, x in flatten(record.config).items() if key not in paths}
    state = f"{record.fingerprint} {record.starting_weights} {values} {step}"
    if len(set(devices.gather(zlib.crc32(state.encode())))) > 1:
        raise CapsjaxError(
            "The processes differ in their data, config or checkpoint. Give each the same command, "
            "and a --workdir on a file system that they share."
        )


def _last_step(config: Config, steps_per_epoch: int, first_step: int, folder: Path) -> int:
    full_length = config.train.epochs * steps_per_epoch
    last_step = min(full_length, config.train.max_steps or full_length)
    if last_step < first_step:
        raise CapsjaxError(
            f"{folder} is already at step {first_step}, and this config ends at step {last_step}. "
            "Raise train.epochs or train.max_steps, or choose another --workdir."
        )
    return last_step


def _list_examples(
    folder: Path, stored: Record | None, dataset: Dataset, inherited: Seen, validated: Seen
) -> None:
    """Writes the image hashes of a new run, or of a format 1 run once its ancestors' are known."""
    is_complete = stored and (inherited or not stored.config.train.init_from)
    if not stored or (is_complete and not (folder / EXAMPLES).exists()):
        Examples.of(dataset, inherited, validated).write(folder)


def _has_finished(folder: Path, step: int, last_step: int, config: Config, own: OwnParts) -> bool:
    """Whether the run is done. One that a callback ended resumes if lengthened, or without it."""
    if not (folder / SUMMARY).exists():
        return False
    target = config.train.target_accuracy
    if step == last_step or not (own.callbacks or target):
        return step == last_step
    summary = read_json(folder / SUMMARY)
    if target and summary.get("ended_by") == TARGET:
        return summary["validation_accuracy"] >= target
    is_same = summary.get("planned_steps") == last_step
    return is_same and summary.get("ended_by") in [name_of(x) for x in own.callbacks]


def _compiled(
    record: Record, compiled: CompiledLearner, dataset: Dataset, order: BatchOrder, own: OwnParts
) -> tuple[Feed, dict[str, Any]]:
    """Compiles the step, refuses one that cannot fit, and returns its feed and what it costs."""
    memory.check_fits(compiled.state_bytes)
    started = time.perf_counter()
    feed = (CaseFeed if dataset.task == SEGMENTATION else choose_feed)(compiled, dataset, order)
    needed = feed.step_memory()
    seconds = time.perf_counter() - started
    memory.check_fits(needed)
    parameters = compiled.learner.blueprint.parameter_count
    logger.info(
        "The network has %s parameters. Its step needs %s, and compiled in %.0f s.",
        f"{parameters:,}",
        in_units(needed),
        seconds,
    )
    return feed, {
        "parameters": parameters,
        "flops": multiply_adds(record, own),
        "step_memory_bytes": needed,
        "compile_seconds": seconds,
        "devices": str(compiled.devices),
    }
