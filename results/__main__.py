"""Runs the named experiments, records them, and writes docs/results.md."""

import argparse
from pathlib import Path

from capsjax.errors import CapsjaxError, unknown
from results.experiments import EXPERIMENTS
from results.page import PAGE, render
from results.recording import measure, save, saved


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m results", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(EXPERIMENTS))
    parser.add_argument(
        "--data", type=Path, help="a dataset's official files, or one of results.small_sets"
    )
    parser.add_argument("--runs", type=Path, default="runs/results", help="for the run folders")
    options = parser.parse_args()
    try:
        for name in options.names:
            if name not in EXPERIMENTS:
                raise unknown("experiment", name, EXPERIMENTS)
        for name in options.names:
            if result := measure(EXPERIMENTS[name], options.runs / name, options.data):
                save(name, result)
            else:
                print(f"{options.runs / name} has already finished: remove it to measure again.")
    except CapsjaxError as error:
        raise SystemExit(f"Error: {error}") from None
    finally:
        PAGE.write_text(render(saved()), encoding="utf-8")


main()
