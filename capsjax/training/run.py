"""`capsjax.train`: from a config to a finished run folder."""

import dataclasses
import logging
import time
import zlib
from pathlib import Path
from typing import Any

from capsjax.config import Config
from capsjax.config.limits import check_limits
from capsjax.config.validation import ConfigLike, flatten, parse
from capsjax.console import show_log
from capsjax.data import BatchOrder, Dataset
from capsjax.data.files import absolute, exists
from capsjax.data.named import NAMES
from capsjax.errors import CapsjaxError
from capsjax.models.network import check_names
from capsjax.paths import PathLike, local_path
from capsjax.runs.files import read_json
from capsjax.runs.record import SUMMARY, Record
from capsjax.training import cost
from capsjax.training.cluster import explaining_lost_process
from capsjax.training.devices import (
    Devices,
    use_compilation_cache,
    warn_of_emulated_type,
    warn_of_unused_gpu,
)
from capsjax.training.heap import reuse_memory_on_cpu
from capsjax.training.journal import Journal, Progress, state_from
from capsjax.training.loop import Loop
from capsjax.training.programs import Programs
from capsjax.training.start import PATH_KEYS, find_start, stored_record
from capsjax.training.step import Learner
from capsjax.training.summary import results

logger = logging.getLogger(__name__)


def train(config: ConfigLike, workdir: PathLike, *, data: Any = None) -> dict[str, Any]:
    """Trains a network in `workdir`, or resumes the run that is there.

    Args:
        config: from `capsjax.load_config` or `capsjax.default_config`, or a nested dict.
        workdir: the run folder.
        data: in place of `config.data.source`, `(images, labels)`, or a dict of such pairs under
            "train" and, optionally, "validation" and "test".

    Returns:
        What `summary.json` holds.
    """
    show_log()
    config = _portable(parse(config), has_arrays=data is not None)
    folder = local_path(workdir, "The work folder")
    check_names(config.model)
    stored = stored_record(folder, config)  # a refusal should not wait for the data
    check_limits(flatten(config), stored and flatten(stored.config))
    reuse_memory_on_cpu()
    devices = Devices()
    devices.check_batch(config.train)
    logger.info("Training on %s, in %s.", devices, folder)
    warn_of_unused_gpu()
    warn_of_emulated_type(config.train.dtype)

    journal = Journal(folder, devices)
    with explaining_lost_process(folder), journal, cost.explaining_exhaustion():
        record, dataset, checkpoint = find_start(folder, config, data)
        _check_agreement(devices, record, checkpoint.step)
        order, programs = prepare(record, dataset, devices)
        first_step = checkpoint.step
        last_step = _last_step(config, order.steps_per_epoch, first_step, folder)
        if first_step == last_step and (folder / SUMMARY).exists():
            logger.info("The run has already finished, at step %d.", last_step)
            devices.on_primary(lambda: record.write(folder))
            return read_json(folder / SUMMARY)

        costs = _compiled(record, programs)
        progress = Progress.of(checkpoint)
        loop = Loop(programs, dataset, order, journal, state_from(checkpoint, programs), progress)
        del checkpoint  # the host's copy of the weights
        journal.begin(record, first_step, progress)
        if first_step:
            logger.info("Resuming from step %d.", first_step)
        loop.run(last_step)
        summary = {
            "steps": last_step,
            "resumed_from": first_step or None,
            **costs,
            **results(loop, programs, dataset, journal.checkpoints),
        }
        journal.finish(summary)
    return summary


def prepare(record: Record, dataset: Dataset, devices: Devices) -> tuple[BatchOrder, Programs]:
    """The data's order and the run's functions, with nothing compiled or allocated yet."""
    config = record.resolved_config
    use_compilation_cache()
    order = BatchOrder(
        dataset.train.labels, config.train.batch_size, config.seed, config.data.balanced
    )
    learner = Learner(config, record.preprocessing, record.blueprint(), order.steps_per_epoch)
    return order, Programs(learner, devices)


def _portable(config: Config, *, has_arrays: bool) -> Config:
    """Makes the data's paths absolute, so that the run finds them from any directory."""

    source, raw_dir = "" if has_arrays else config.data.source, config.data.raw_dir
    is_path = source and source not in NAMES and exists(absolute(source))
    data = dataclasses.replace(
        config.data,
        source=str(absolute(source)) if is_path else source,
        raw_dir=raw_dir and str(absolute(raw_dir)),
    )
    return dataclasses.replace(config, data=data)


def _check_agreement(devices: Devices, record: Record, step: int) -> None:
    settings = {key: x for key, x in flatten(record.config).items() if key not in PATH_KEYS}
    identity = f"{record.fingerprint} {settings} {step}"
    if len(set(devices.gather(zlib.crc32(identity.encode())))) > 1:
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


def _compiled(record: Record, programs: Programs) -> dict[str, Any]:
    """Compiles the step, refuses one that cannot fit, and returns what it costs."""
    cost.check_fits(programs.state_bytes)
    started = time.perf_counter()
    memory = cost.step_memory(programs.step)
    seconds = time.perf_counter() - started
    cost.check_fits(memory)
    parameters = programs.learner.blueprint.parameter_count
    logger.info(
        "The network has %s parameters. Its step needs %s, and compiled in %.0f s.",
        f"{parameters:,}",
        cost.in_units(memory),
        seconds,
    )
    return {
        "parameters": parameters,
        "flops": cost.multiply_adds(record),
        "step_memory_bytes": memory,
        "compile_seconds": seconds,
        "devices": str(programs.devices),
    }
