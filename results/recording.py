"""Runs an experiment, and keeps its figures in a small JSON file."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from benchmarks.timing import hardware
from capsjax.analysis.comparison import Run, compare
from capsjax.cli import parse
from capsjax.cli.analysis import varied
from capsjax.cli.parsing import config_from
from capsjax.config import Config
from capsjax.config.validation import flatten
from capsjax.data.named.names import NAMES
from capsjax.errors import CapsjaxError
from capsjax.runs.record import RECORD, ROBUSTNESS, SUMMARY
from capsjax.search import plan

MEASURED = Path(__file__).parent / "measured"

_WHERE_PRESENT = ("choice", "test_calibration_error", "test_ranked_match")

Result = dict[str, Any]


def settings(config: Config) -> dict[str, Any]:
    """The config's keys, as JSON holds them."""
    return json.loads(json.dumps(flatten(config)))


def config_of(command: str) -> Config:
    return config_from(parse(command.split()))


class OutOfTime(Exception):
    """The runs were stopped at the deadline, and have saved their progress."""


def measure(
    command: str,
    workdir: Path,
    place: Path | None = None,
    deadline: float | None = None,
    further: Callable[[Path], dict[str, float]] | None = None,
) -> Result | None:
    """Runs `command`, or resumes it. None if its runs had all finished before.

    Args:
        command: the arguments of `capsjax`.
        workdir: its run folder.
        place: a named dataset's official files, or a folder that holds them under the dataset's
            name, or else the source itself.
        deadline: by `time.time`, when to stop.
        further: measures more figures of a finished run's folder.
    """
    options, config = parse(command.split()), config_of(command)
    is_sweep = command.startswith("compare")
    names = plan(config, *varied(options)) if is_sweep else [""]
    folders = list(dict.fromkeys(workdir / name.partition("/")[0] for name in names))

    def have_finished() -> bool:
        last_file = ROBUSTNESS if is_sweep and options.robustness else SUMMARY
        return all((folder / last_file).exists() for folder in folders)

    if have_finished():
        return None
    arguments = [*command.split(), f"--workdir={workdir}", *_data_flags(config, place)]
    is_whole, started = not workdir.exists(), time.time()
    status = _run(arguments, deadline)
    if status is None and not have_finished():
        raise OutOfTime
    if status:
        raise CapsjaxError(f"The runs in {workdir} have not all finished, so nothing is recorded.")
    seconds = time.time() - started
    # The recipe that a run has chosen writes its record just before the test split is scored.
    chosen = {"seconds_to_choose": round((folders[0] / RECORD).stat().st_mtime - started)}
    variants = compare(folders).variants
    return {
        "command": command,
        "hardware": hardware(),
        "command_seconds": round(seconds) if is_whole else None,
        **(chosen if is_whole and config.train.choose else {}),
        "variants": {
            each.name: [
                _figures(run) | (further(run.folder) if further else {}) for run in each.runs
            ]
            for each in variants
        },
        "settings": settings(config),
    }


def _data_flags(config: Config, place: Path | None) -> list[str]:
    if place is None:
        return []
    if (name := config.data.source) not in NAMES:
        return [f"--config.data.source={place}"]
    return [f"--config.data.raw_dir={place / name if (place / name).is_dir() else place}"]


def _run(arguments: list[str], deadline: float | None) -> int | None:
    """The exit status of `capsjax`, or None if the deadline stopped it. SIGTERM makes it save."""
    with subprocess.Popen([sys.executable, "-m", "capsjax", *arguments]) as process:
        try:
            return process.wait(None if deadline is None else deadline - time.time())
        except subprocess.TimeoutExpired:
            process.terminate()
            return None


def _figures(run: Run) -> dict[str, Any]:
    if run.summary["test_accuracy"] is None:
        raise CapsjaxError(f"The data of {run.folder} has no test split, so nothing is recorded.")
    kept = ("parameters", "test_examples", "test_accuracy", "validation_accuracy")
    return {
        "seed": run.record.config.seed,
        "learning_rate": run.record.config.train.learning_rate,
        "epochs": run.metrics[-1]["epoch"],
        "train_seconds": round(run.summary["train_seconds"], 1),
        **{name: run.summary[name] for name in kept},
        **run.robustness.get("figures", {}),
        **{name: run.summary[name] for name in _WHERE_PRESENT if name in run.summary},
        "test_curve": [line["test_accuracy"] for line in run.metrics if "test_accuracy" in line],
    }


def save(name: str, result: Mapping[str, Any]) -> None:
    (MEASURED / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n")


def saved() -> dict[str, Result]:
    return {path.stem: json.loads(path.read_text()) for path in sorted(MEASURED.glob("*.json"))}
