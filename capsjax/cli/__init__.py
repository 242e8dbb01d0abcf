"""The `capsjax` command. Commands import the library only once they run, so help is instant."""

import signal
import sys
from collections.abc import Sequence

from capsjax.cli import analysis, inference, training
from capsjax.cli.parsing import Options, Parser
from capsjax.cli.streams import tolerant_streams
from capsjax.console import as_line, show_log
from capsjax.errors import CapsjaxError

__all__ = ["main"]

_COMMANDS = (
    training.add_train,
    training.add_inspect,
    inference.add_predict,
    inference.add_evaluate,
    inference.add_calibrate,
    analysis.add_report,
    analysis.add_robustness,
    analysis.add_compare,
    inference.add_export,
)


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command. An error that the user can fix prints one line and exits with status 1."""
    with tolerant_streams():
        try:
            options = parse(sys.argv[1:] if arguments is None else arguments)
            show_log(stdout_is_free=not options.prints_data)
            options.command(options)
        except CapsjaxError as error:
            sys.exit(f"Error: {as_line(str(error))}")
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)


def parse(arguments: Sequence[str]) -> Options:
    parser = Parser(
        prog="capsjax",
        description="Train, use and compare capsule networks.",
        epilog="example:\n  capsjax train --config=quickstart",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for add in _COMMANDS:
        add(commands)
    return parser.parse(commands.choices, arguments)
