"""`capsjax train` and `capsjax inspect`."""

import logging
from pathlib import Path
from typing import Any

from capsjax.cli.parsing import Options, add_command, add_config, config_from


def add_train(commands: Any) -> None:
    parser = add_command(
        commands,
        "train",
        _train,
        example="capsjax train --config=quickstart\n"
        "capsjax train --config=photos --config.data.source=my_pictures\n"
        "capsjax train --config=configs/gtsrb_modified.py --config.train.epochs=5",
    )
    add_config(parser)
    parser.add_argument("--workdir", metavar="DIR", help="the run folder; runs/<config name>")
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
    config = config_from(options)
    place = (options.coordinator, options.processes, options.process_id)
    if options.distributed or any(part is not None for part in place):
        from capsjax.training.cluster import join_cluster

        if join_cluster(*place) != 0:
            logging.getLogger("capsjax").setLevel(logging.WARNING)

    from capsjax.training.run import train

    train(config, options.workdir or Path("runs", Path(options.config).stem))


def add_inspect(commands: Any) -> None:
    example = "capsjax inspect --config=photos --config.data.source=my_pictures"
    add_config(add_command(commands, "inspect", _inspect, example=example))


def _inspect(options: Options) -> None:
    """Show a config's classes, capsules, parameters, FLOPs and memory, without training."""
    config = config_from(options)

    from capsjax.training.inspection import inspect

    for line in inspect(config):
        print(line, flush=True)
