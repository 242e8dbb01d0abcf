"""argparse, with one-line errors and `--config.KEY=VALUE` overrides."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import capsjax
from capsjax.errors import CapsjaxError, unknown

if TYPE_CHECKING:
    from capsjax.config import Config
    from capsjax.runs.classifier import Classifier

Options = argparse.Namespace

_OVERRIDE = "--config."


class Parser(argparse.ArgumentParser):
    """Raises `CapsjaxError` where argparse would print its usage and exit."""

    def __init__(self, **settings: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **settings)
        self.flags: list[str]

    def add_argument(self, *names: str, **settings: Any) -> argparse.Action:
        self.flags = [*getattr(self, "flags", []), *(x for x in names if x.startswith("--"))]
        return super().add_argument(*names, **settings)

    def error(self, message: str) -> NoReturn:
        raise CapsjaxError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def parse(self, commands: Mapping[str, "Parser"], arguments: Sequence[str]) -> Options:
        """Returns a command's options, with its config overrides as `overrides`."""
        if not arguments or arguments[0] in ("-h", "--help"):
            self.print_help()
            self.exit()
        if arguments[0] not in commands:
            raise unknown("command", arguments[0], commands)
        command = commands[arguments[0]]
        rest, overrides = _without_overrides(arguments[1:])
        given = [word.partition("=")[0] for word in rest if word.startswith("--")]
        # only data.* overrides apply, to read other labelled data
        if "--config" not in command.flags:
            is_free = [key.startswith("data.") and "--source" in command.flags for key in overrides]
            given += [_OVERRIDE + x for x, free in zip(overrides, is_free, strict=True) if not free]
        for flag in given:
            if flag not in (*command.flags, "--"):
                data = ["--config.data.source"] if "--config" in command.flags else []
                raise unknown("option", flag, data if "data" in flag and data else command.flags)
        return command.parse_intermixed_args(rest, Options(overrides=overrides))


def add_command(
    commands: Any,
    name: str,
    command: Callable[[Options], None],
    *,
    example: str,
    prints_data: bool = False,
) -> Parser:
    """Adds a command, described by its function's docstring."""
    summary = (command.__doc__ or "").splitlines()[0]
    lines = "\n".join(f"  {line}" for line in example.splitlines())
    parser = commands.add_parser(
        name, help=summary.replace("%", "%%"), description=summary, epilog=f"example:\n{lines}"
    )
    parser.set_defaults(command=command, prints_data=prints_data)
    return parser


def add_config(parser: Parser, *, required: bool = True) -> None:
    parser.add_argument(
        "--config",
        required=required,
        help="a config file, or the name of a shipped one, such as quickstart. "
        "Change any key with --config.KEY=VALUE",
    )


def add_run(parser: Parser) -> None:
    """Adds the arguments of `capsjax.load`."""
    parser.add_argument("run", metavar="RUN", help="the run folder")
    add_allow_import(parser)


def add_labelled(parser: Parser, splits: str = "train, validation, test (the default)") -> None:
    """Adds the arguments of `Classifier.evaluate`."""
    parser.add_argument(
        "labelled",
        metavar="DATA",
        nargs="?",
        help=f"{splits}, or another labelled folder, table or file of arrays",
    )
    parser.add_argument("--source", metavar="PATH", help="where the run's own data has moved to")


def add_allow_import(parser: Parser) -> None:
    parser.add_argument(
        "--allow-import", action="store_true", help="import the code of your own that the run names"
    )


def load_run(options: Options) -> "Classifier":
    """Loads the run, with any `data.*` overrides that say how to read the labelled data."""
    keys = {key.removeprefix("data."): x for key, x in options.overrides.items()}
    options.labelled = keys.pop("source", getattr(options, "labelled", None))
    return capsjax.load(options.run, allow_import=options.allow_import, reading=keys)


def config_from(options: Options, base: "Config | None" = None) -> "Config":
    """`base`, or else the config that `--config` names, with the command's overrides."""
    from capsjax.config import load_config
    from capsjax.config.history import recipes_of
    from capsjax.config.overrides import override
    from capsjax.recipe.relevance import without_superseded

    recipe = base or load_config(options.config)
    config = override(recipe, options.overrides)
    return without_superseded(config, recipes_of(recipe), typed=options.overrides)


def _without_overrides(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    rest, overrides, words = [], {}, list(arguments)
    while words:
        word = words.pop(0)
        if not word.startswith(_OVERRIDE):
            rest.append(word)
            continue
        key, has_value, value = word.removeprefix(_OVERRIDE).partition("=")
        if not has_value:
            if not words or words[0].startswith("--"):
                raise CapsjaxError(f"{word} needs a value: write {word}=VALUE.")
            value = words.pop(0)
        overrides[key] = value
    return rest, overrides
