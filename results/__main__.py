"""Runs the named experiments, records them, and writes docs/results.md and the README's plot."""

import argparse
import time
from pathlib import Path

from capsjax.errors import CapsjaxError, unknown
from results.experiments import EXPERIMENTS, FURTHER, GROUPS
from results.page import PAGE, render
from results.plot import PLOT, accuracy_against_time
from results.recording import OutOfTime, measure, save, saved

OUT_OF_TIME = 75  # the exit status of sysexits.h for "try again"


def main(arguments: list[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    try:
        names = _experiments(options.names, is_listing=options.show)
        if options.show:
            print("\n".join(f"{x}: capsjax {EXPERIMENTS[x]}" for x in names))
        else:
            _record(names, options)
    except CapsjaxError as error:
        raise SystemExit(f"Error: {error}") from None
    except OutOfTime:
        print("The time is up. The same command goes on from here.")
        raise SystemExit(OUT_OF_TIME) from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m results", description=__doc__)
    groups = " or ".join(GROUPS)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"an experiment, or what is missing of {groups}"
    )
    parser.add_argument(
        "--show", action="store_true", help="only print each one's command; without a name, all"
    )
    parser.add_argument(
        "--data",
        type=Path,
        help="a dataset's official files, a folder with those of each dataset under its name, "
        "or what results.small_sets or results.viewpoints has written",
    )
    parser.add_argument("--runs", type=Path, default="runs/results", help="for the run folders")
    parser.add_argument("--minutes", type=_minutes, help="save and stop after so long")
    return parser


def _minutes(text: str) -> float:
    if not 0 < (minutes := float(text)) < 10**6:
        raise argparse.ArgumentTypeError(f"must be above 0 and below a million, not {text}")
    return minutes


def _experiments(given: list[str], *, is_listing: bool) -> list[str]:
    """Of a group, only those without a result are run, so it can go on from another machine."""
    names, done = [], () if is_listing else saved()
    for name in given:
        if name in GROUPS:
            names += [member for member in GROUPS[name] if member not in done]
        elif name in EXPERIMENTS:
            names.append(name)
        else:
            raise unknown("experiment", name, [*GROUPS, *EXPERIMENTS])
    return [*EXPERIMENTS] if is_listing and not given else names


def _record(names: list[str], options: argparse.Namespace) -> None:
    deadline = options.minutes and time.time() + 60 * options.minutes
    try:
        for name in names:
            folder, further = options.runs / name, FURTHER.get(name.removesuffix("_pooling"))
            if result := measure(EXPERIMENTS[name], folder, options.data, deadline, further):
                save(name, result)
            else:
                print(f"{folder} has already finished: remove it to measure again.")
    finally:
        _publish()


def _publish() -> None:
    PAGE.write_text(render(saved()), encoding="utf-8")
    accuracy_against_time(saved()).savefig(PLOT, dpi=110)


if __name__ == "__main__":
    main()
