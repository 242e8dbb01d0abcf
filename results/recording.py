"""Runs an experiment, and keeps its figures in a small JSON file."""

import json
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.timing import hardware
from capsjax.analysis.comparison import Run, compare
from capsjax.analysis.sweeps import plan
from capsjax.cli import parse
from capsjax.cli.analysis import varied
from capsjax.cli.parsing import config_from
from capsjax.config import Config
from capsjax.config.validation import flatten
from capsjax.data.named import NAMES
from capsjax.errors import CapsjaxError
from capsjax.runs.record import SUMMARY

MEASURED = Path(__file__).parent / "measured"

Result = dict[str, Any]


def settings(config: Config) -> dict[str, Any]:
    """The config's keys, as JSON holds them."""
    return json.loads(json.dumps(flatten(config)))


def config_of(command: str) -> Config:
    return config_from(parse(command.split()))


def runs_of(command: str, workdir: Path) -> dict[Path, Config]:
    """The command's runs, by folder."""
    if not command.startswith("compare"):
        return {workdir: config_of(command)}
    runs = plan(config_of(command), varied(parse(command.split())))
    return {workdir / name: config for name, config in runs.items()}


def measure(command: str, workdir: Path, place: Path | None = None) -> Result | None:
    """Runs `command`, or resumes it. None if its runs had all finished before.

    `place` is where the data lies: a named dataset's official files, or else the source itself.
    """
    if all((folder / SUMMARY).exists() for folder in runs_of(command, workdir)):
        return None
    arguments = [*command.split(), f"--workdir={workdir}"]
    if place is not None:
        key = "raw_dir" if config_of(command).data.source in NAMES else "source"
        arguments.append(f"--config.data.{key}={place}")
    is_whole, started = not workdir.exists(), time.perf_counter()
    if subprocess.run([sys.executable, "-m", "capsjax", *arguments]).returncode:
        raise CapsjaxError(f"The runs in {workdir} have not all finished, so nothing is recorded.")
    seconds = round(time.perf_counter() - started) if is_whole else None
    return figures(command, workdir) | {"hardware": hardware(), "command_seconds": seconds}


def figures(command: str, workdir: Path) -> Result:
    """What the command's finished runs say of themselves."""
    variants = compare(runs_of(command, workdir)).variants
    return {
        "command": command,
        "variants": {each.name: [_figures(run) for run in each.runs] for each in variants},
        "settings": settings(config_of(command)),
    }


def _figures(run: Run) -> dict[str, Any]:
    if run.summary["test_accuracy"] is None:
        raise CapsjaxError(f"The data of {run.folder} has no test split, so nothing is recorded.")
    kept = ("parameters", "test_examples", "test_accuracy", "validation_accuracy")
    return {
        "seed": run.record.config.seed,
        "epochs": run.metrics[-1]["epoch"],
        "train_seconds": round(run.summary["train_seconds"], 1),
        **{name: run.summary[name] for name in kept},
        "test_curve": [line["test_accuracy"] for line in run.metrics if "test_accuracy" in line],
    }


def save(name: str, result: Mapping[str, Any]) -> None:
    (MEASURED / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n")


def saved() -> dict[str, Result]:
    return {path.stem: json.loads(path.read_text()) for path in sorted(MEASURED.glob("*.json"))}
