"""`calibration.json`, which is valid for one checkpoint of a run."""

import contextlib
import logging
import math
from pathlib import Path

import numpy as np

from capsjax.errors import CapsjaxError
from capsjax.runs.record import SUMMARY
from capsjax.runs.storage import as_json, check_ours, check_writable, read_json, replace_files
from capsjax.tasks.calibration import Calibration

logger = logging.getLogger(__name__)

CALIBRATION = "calibration.json"


def check_room_for_calibration(folder: Path, flag: str) -> None:
    """Refuses to replace another program's calibration.json. A truncated one of ours may go."""
    path, start = folder / CALIBRATION, b'{"checkpoint"'
    check_ours(path, lambda old: start.startswith(b"".join(old.split())[: len(start)]), flag)
    if folder.is_dir():
        check_writable(path, "Copy the run to a folder that can be written.")


def calibration_files(folder: Path, calibration: Calibration, step: int) -> dict[Path, bytes]:
    content = {"checkpoint": step, "coefficients": calibration.coefficients}
    return {folder / CALIBRATION: as_json(content)}


def write_calibration(folder: Path, calibration: Calibration, step: int) -> None:
    """Writes the file, and clears the summary's calibration error if the coefficients changed."""
    files, former = calibration_files(folder, calibration, step), None
    with contextlib.suppress(CapsjaxError):
        former = stored_coefficients(folder, step)
    is_same = former and np.allclose(former, calibration.coefficients, 1e-3, 1e-3)
    with contextlib.suppress(CapsjaxError):  # the run may have no summary
        summary = read_json(folder / SUMMARY) | {"test_calibration_error": None}
        files = files if is_same else {folder / SUMMARY: as_json(summary)} | files
    replace_files(files)


def stored_coefficients(folder: Path, step: int) -> tuple[float, ...] | None:
    """The coefficients for checkpoint `step`, or None. Raises if the file is damaged."""
    if not (path := folder / CALIBRATION).exists():
        return None
    with contextlib.suppress(CapsjaxError, KeyError, TypeError):
        kept = read_json(path)
        coefficients, checkpoint = tuple(kept["coefficients"]), kept["checkpoint"]
        if len(coefficients) == 4 and all(map(math.isfinite, coefficients)):
            return coefficients if checkpoint == step else None
    raise CapsjaxError(f"{path} is damaged, so there are no probabilities. Run capsjax calibrate.")


def read_calibration(folder: Path, step: int, *, exclusive: bool) -> Calibration | None:
    """The calibration, or None if missing or damaged: the run must load, to be recalibrated."""
    try:
        coefficients = stored_coefficients(folder, step)
    except CapsjaxError as damage:
        logger.warning("%s", damage)
        return None
    return Calibration(coefficients, exclusive) if coefficients else None
