"""`calibration.json`, which holds for one checkpoint of a run."""

import logging
import math
from pathlib import Path

from capsjax.errors import CapsjaxError
from capsjax.runs.storage import check_ours, read_json, write_json
from capsjax.tasks.calibration import Calibration

logger = logging.getLogger(__name__)

CALIBRATION = "calibration.json"


def check_room_for_calibration(folder: Path, flag: str) -> None:
    """A camera's calibration, say, may have that name. One of ours that was cut short may go."""
    start = b'{"checkpoint"'

    def is_ours(old: bytes) -> bool:
        return start.startswith(b"".join(old.split())[: len(start)])

    check_ours(folder / CALIBRATION, is_ours, flag)


def write_calibration(folder: Path, calibration: Calibration, step: int) -> None:
    write_json(folder / CALIBRATION, {"checkpoint": step, "coefficients": calibration.coefficients})


def read_calibration(folder: Path, step: int, *, exclusive: bool) -> Calibration | None:
    """None unless the run has one for that checkpoint. Its scores are of use without."""
    if not (path := folder / CALIBRATION).exists():
        return None
    try:
        kept = read_json(path)
        coefficients, checkpoint = tuple(kept["coefficients"]), kept["checkpoint"]
        if len(coefficients) == 4 and all(map(math.isfinite, coefficients)):
            return Calibration(coefficients, exclusive) if checkpoint == step else None
    except (CapsjaxError, KeyError, TypeError):
        pass
    logger.warning("%s is damaged, so there are no probabilities. Run capsjax calibrate.", path)
    return None
