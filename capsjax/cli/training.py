"""`capsjax train` and `capsjax inspect`."""

import logging
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from capsjax.cli.parsing import Options, add_allow_import, add_command, add_config, config_from
from capsjax.cli.streams import show
from capsjax.console import as_line
from capsjax.errors import CapsjaxError
from capsjax.importing import is_import
from capsjax.paths import local_path

if TYPE_CHECKING:
    from capsjax.config import Config
    from capsjax.recipe.own_parts import OwnParts

logger = logging.getLogger(__name__)


def add_train(commands: Any) -> None:
    parser = add_command(
        commands,
        "train",
        _train,
        example="capsjax train --config=quickstart\n"
        "capsjax train --config=photos --config.data.source=my_images\n"
        "capsjax train --config=configs/gtsrb_modified.py --config.train.epochs=5\n"
        "capsjax train --workdir=runs/quickstart",
    )
    add_config(parser, required=False)
    parser.add_argument(
        "--workdir",
        metavar="DIR",
        help="the run folder; runs/<config name>. Without --config, its run resumes as it was",
    )
    add_allow_import(parser)
    parser.add_argument(
        "--distributed", action="store_true", help="train on all the hosts of a SLURM or MPI job"
    )
    parser.add_argument(
        "--coordinator", metavar="HOST:PORT", help="without SLURM or MPI: process 0's address"
    )
    parser.add_argument("--processes", type=int, metavar="N", help="with it: how many there are")
    parser.add_argument("--process-id", type=int, metavar="I", help="with it: which this is")


def _train(options: Options) -> None:
    """Train a network, or resume its run."""
    if not (options.config or options.workdir):
        raise CapsjaxError(
            "One argument is required: --config, or the --workdir of a run to resume. "
            "See `capsjax train --help`."
        )
    workdir = options.workdir or Path("runs", Path(options.config).stem)
    folder = local_path(workdir, "The work folder")
    config, own = _config_and_parts(folder, options)

    from capsjax.search import train_or_resume

    as_stored = not (
        options.config or {"train.init_from", "model.pretrained"} & {*options.overrides}
    )
    train = partial(train_or_resume, config, folder, None, own, as_stored=as_stored)
    place = (options.coordinator, options.processes, options.process_id)
    if options.distributed or any(part is not None for part in place):
        _train_in_cluster(train, place)
    else:
        train()


def _train_in_cluster(train: Callable[[], object], place: tuple[Any, Any, Any]) -> None:
    from capsjax.training.cluster import ProcessLost, join_cluster

    if join_cluster(*place) != 0:
        logging.getLogger("capsjax").setLevel(logging.WARNING)
    try:
        train()
    except ProcessLost as error:
        print(f"Error: {as_line(str(error))}", file=sys.stderr, flush=True)
        os._exit(1)  # on a normal exit, JAX would wait minutes for the lost process


def _config_and_parts(folder: Path, options: Options) -> tuple["Config", "OwnParts"]:
    from capsjax.recipe.own_parts import OwnParts
    from capsjax.recipe.relevance import check_used
    from capsjax.training.transfer import has_checkpoints

    stored, own = (None, OwnParts()) if options.config else _stored_run(folder, options)
    config = config_from(options, stored)
    if not (stored or has_checkpoints(folder)):  # a stored run may have a setting with no effect
        check_used(config, typed=options.overrides)
    return config, own


def _stored_run(folder: Path, options: Options) -> tuple["Config", "OwnParts"]:
    """The run's config and custom parts. Its code is imported only if the user allows it."""
    from capsjax.config.overrides import override
    from capsjax.recipe.own_parts import OwnParts
    from capsjax.runs.record import RECORD, Record

    has_folds = not (folder / RECORD).exists() and (folder / "fold_0" / RECORD).exists()
    try:
        record = Record.read(folder / "fold_0" if has_folds else folder)
    except CapsjaxError as error:
        action = "resume its trials" if (folder / "trials").is_dir() else "start a new run"
        raise CapsjaxError(f"{error} To {action}, give --config.") from error
    if objects := [part for part, name in record.own.items() if not is_import(name)]:
        raise CapsjaxError(
            f"{folder} has your own {objects[0]}, which cannot be imported. Resume it in Python, "
            f"with capsjax.train(..., {objects[0]}=...)."
        )
    code = record.imports | record.own | {"train.loss": record.config.train.loss}
    for key, name in code.items():
        if is_import(name) and not options.allow_import and key not in options.overrides:
            raise CapsjaxError(
                f"{folder} uses the {key.rpartition('.')[2]} {name!r}, and a run imports nothing "
                "unasked. If you trust that code, add --allow-import."
            )
    config, own = _with_its_data(record.config, folder, options), OwnParts().importing(record.own)
    config = override(config, {"data.fold": None}) if has_folds else config
    return config, own


def _with_its_data(config: "Config", folder: Path, options: Options) -> "Config":
    from capsjax.config.overrides import override
    from capsjax.data.named.names import NAMES
    from capsjax.runs.rereading import check_stored_source

    source, raw_dir = config.data.source, config.data.raw_dir
    if source not in NAMES and "data.source" not in options.overrides:
        if not source:
            raise CapsjaxError(
                f"{folder} was trained on arrays. Resume it in Python: "
                "capsjax.train(capsjax.load(run).config, run, data=...)."
            )
        check_stored_source(folder, source, "--config.data.source")
    if Path(raw_dir).exists() or "data.raw_dir" in options.overrides:
        return config
    logger.info("data.raw_dir %s is gone: using a prepared or downloaded copy.", raw_dir)
    return override(config, {"data.raw_dir": ""})


def add_inspect(commands: Any) -> None:
    example = "capsjax inspect --config=photos --config.data.source=my_images"
    add_config(add_command(commands, "inspect", _inspect, example=example))


def _inspect(options: Options) -> None:
    """Show a config's classes, capsules, parameters, FLOPs and memory, without training."""
    config = config_from(options)

    from capsjax.recipe.relevance import check_used
    from capsjax.training.inspection import inspect

    check_used(config, typed=options.overrides)
    for line in inspect(config):
        show(line)
