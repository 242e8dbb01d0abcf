"""The checkpoint that stands for a run: the one in its summary, else its best or latest so far."""

from pathlib import Path
from typing import Any

from capsjax.errors import CapsjaxError
from capsjax.runs.checkpoints import Checkpoint, Checkpoints
from capsjax.runs.record import SUMMARY
from capsjax.runs.storage import read_json


def chosen_checkpoint(folder: Path) -> tuple[Checkpoint, dict[str, Any]]:
    """The checkpoint, and the choices that validation data made for it, such as thresholds."""
    step, choices = _chosen(folder)
    return Checkpoints(folder).restore([step], with_optimizer=False), choices


def chosen_checksum(folder: Path) -> tuple[int, int]:
    """The checkpoint's step, and the checksum of its weights, which are not read."""
    step, _ = _chosen(folder)
    return step, Checkpoints(folder).checksum(step)


def _chosen(folder: Path) -> tuple[int, dict[str, Any]]:
    checkpoints = Checkpoints(folder)
    if not (steps := checkpoints.steps()):
        raise CapsjaxError(f"{folder} has no checkpoint yet.")
    try:
        if (folder / SUMMARY).exists():
            choices = read_json(folder / SUMMARY)
            step = choices["checkpoint"]
        else:
            choices = checkpoints.progress(steps[0])["best"] or {}
            step = choices.get("step", steps[0])
    except (CapsjaxError, KeyError) as error:  # the latest may be far worse than the chosen one
        raise CapsjaxError(
            f"Cannot tell which checkpoint stands for {folder} ({error}). To choose one again, "
            "delete any summary.json there and repeat the train command."
        ) from error
    return step, choices
