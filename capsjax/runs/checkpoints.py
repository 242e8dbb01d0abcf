"""`checkpoints/<step>/`: Orbax checkpoints that are either whole or ignored.

They follow Orbax's protocol for file systems without atomic renames: a checkpoint is written in
place, and counts once its commit file exists. Orbax's storage layer still locks and renames single
files, so it writes to a local folder, and only plain copies reach the run folder.
"""

import contextlib
import dataclasses
import json
import logging
import os
import shutil
import tempfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from capsjax.errors import CapsjaxError
from capsjax.global_state import keeping_global_state, keeping_root_logger
from capsjax.runs.storage import read_json, write_durably, write_json

with keeping_global_state():
    import orbax.checkpoint as ocp

logger = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]

CHECKPOINTS = "checkpoints"
_COMMIT_FILE = "commit_success.txt"
_NOTES = "notes.json"
_ARRAY_ITEMS = ("weights", "optimizer")


class NoCheckpoint(CapsjaxError):
    """The checkpoint is corrupt or gone, and trying again will not help."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """One step's arrays by name, and the progress that the training loop needs to resume."""

    step: int
    weights: Arrays
    optimizer: Arrays
    progress: dict[str, Any]
    checksum: int | None = None  # of the weights, once they have been saved


class Checkpoints:
    """The checkpoints of one run folder. Only one process touches them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._root = folder.resolve() / CHECKPOINTS  # Orbax needs absolute paths

    def steps(self) -> list[int]:
        """The steps whose save was finished, newest first."""
        finished = (path.parent.name for path in self._root.glob(f"*/{_COMMIT_FILE}"))
        return sorted((int(name) for name in finished if name.isdecimal()), reverse=True)

    def save(self, checkpoint: Checkpoint) -> None:
        arrays = {item: getattr(checkpoint, item) for item in _ARRAY_ITEMS}
        notes = {
            "progress": checkpoint.progress,
            "checksums": {item: _checksum(values) for item, values in arrays.items()},
        }
        target = self._root / str(checkpoint.step)
        try:
            with tempfile.TemporaryDirectory(prefix="capsjax-") as local, _orbax() as orbax:
                staged = Path(local).resolve()
                for item, values in arrays.items():
                    if values:  # Orbax refuses an optimiser that has no state
                        orbax.save(staged / item, values)
                _remove(target)
                _copy(staged, target)
            write_durably(target / _NOTES, json.dumps(notes).encode())
            write_durably(target / _COMMIT_FILE, b"")
        except (OSError, ValueError) as error:  # Orbax's storage layer raises the latter
            _remove(target)
            steps = self.steps()
            kept = f" Step {steps[0]} is kept, and the same command resumes it." if steps else ""
            raise CapsjaxError(
                f"Cannot save step {checkpoint.step} ({_reason(error)}). Is there room on the "
                f"disks of {self._root} and {tempfile.gettempdir()}?{kept}"
            ) from error

    def update_progress(self, step: int, progress: dict[str, Any]) -> None:
        """Changes a saved step's notes, and leaves its arrays alone."""
        write_json(self._root / str(step) / _NOTES, self._notes(step) | {"progress": progress})

    def keep_only(self, steps: Collection[int]) -> None:
        """Removes all checkpoints but `steps`, and whatever interrupted saves have left."""
        for path in self._root.glob("*"):
            if path.name.isdecimal() and int(path.name) not in steps:
                _remove(path)

    def progress(self, step: int) -> dict[str, Any]:
        return self._notes(step)["progress"]

    def checksum(self, step: int) -> int:
        """The checksum of a step's weights."""
        return self._notes(step)["checksums"]["weights"]

    def restore(self, steps: Iterable[int], *, with_optimizer: bool = True) -> Checkpoint:
        """Restores the first of `steps`. With the optimiser, it skips damaged ones.

        Resuming from an earlier step reaches the same weights, but predicting with one would be
        wrong.
        """
        damaged = []
        for step in steps:
            try:
                checkpoint = self._restored(step, _ARRAY_ITEMS[: 1 + with_optimizer])
            except MemoryError:
                raise
            except Exception as error:  # damage surfaces as almost any type
                _check_readable(self._root / str(step))
                damaged.append(f"Checkpoint {step} is corrupt ({_reason(error)}).")
                if with_optimizer:
                    continue
                raise NoCheckpoint(
                    f"{damaged[0]} It stands for {self.folder}, so restore it from a backup. To "
                    "choose and score other weights, delete any summary.json there and repeat the "
                    "train command."
                ) from error
            if damaged:
                logger.warning("%s Falling back to checkpoint %d.", " ".join(damaged), step)
            return checkpoint
        raise NoCheckpoint(f"{self._root} has no usable checkpoint. {' '.join(damaged)}".strip())

    def _notes(self, step: int) -> dict[str, Any]:
        return read_json(self._root / str(step) / _NOTES)

    def _restored(self, step: int, items: tuple[str, ...]) -> Checkpoint:
        notes = self._notes(step)
        with _orbax() as orbax:
            paths = {item: self._root / str(step) / item for item in items}
            found = {item: orbax.restore(x) if x.exists() else {} for item, x in paths.items()}
        for item in items:
            if _checksum(found[item]) != notes["checksums"][item]:
                raise ValueError(f"the checksum of its {item} is wrong")
        arrays = found["weights"], found.get("optimizer", {})
        return Checkpoint(step, *arrays, notes["progress"], notes["checksums"]["weights"])


def check_same_shapes(found: Arrays, expected: dict[str, Any], whose: str) -> None:
    """Refuses arrays that differ from `expected` in their names or shapes."""
    for name in sorted(found.keys() | expected.keys()):
        has, needs = (side[name].shape if name in side else "absent" for side in (found, expected))
        if has != needs:
            raise CapsjaxError(
                f"The weights of {whose} do not fit this network: {name} is {has} there, "
                f"and {needs} here."
            )


@contextlib.contextmanager
def _orbax() -> Iterator[ocp.Checkpointer]:
    process = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(
        primary_host=process, active_processes={process}, barrier_sync_key_prefix="capsjax"
    )
    in_place = ocp.options.AtomicityOptions(mode=ocp.options.AtomicityMode.COMMIT_FILE)
    with keeping_root_logger():
        handler = ocp.StandardCheckpointHandler(multiprocessing_options=alone)
        with ocp.Checkpointer(
            handler, multiprocessing_options=alone, atomicity_options=in_place
        ) as checkpointer:
            yield checkpointer


def _check_readable(checkpoint: Path) -> None:
    """Raises on a read error, which may be temporary, so it is not mistaken for corruption."""
    try:
        for path in filter(Path.is_file, checkpoint.rglob("*")):
            path.read_bytes()
    except OSError as error:
        raise CapsjaxError(
            f"Cannot read {checkpoint}: {_reason(error)}. Try again or, to use the checkpoint "
            "before it, move that folder away."
        ) from error


def _copy(staged: Path, target: Path) -> None:
    for path in filter(Path.is_file, staged.rglob("*")):
        copy = target / path.relative_to(staged)
        copy.parent.mkdir(parents=True, exist_ok=True)
        write_durably(copy, path.read_bytes())


def _remove(checkpoint: Path) -> None:
    """Removes what a save writes. Anything else in the folder is the user's."""
    if not checkpoint.is_dir():
        return
    (checkpoint / _COMMIT_FILE).unlink(missing_ok=True)  # first, so a half-removed one is ignored
    if checkpoint.is_symlink():
        return
    (checkpoint / _NOTES).unlink(missing_ok=True)
    for item in (checkpoint / name for name in _ARRAY_ITEMS):
        if not item.is_symlink():
            for path in item.rglob("*"):
                _empty(path)
            shutil.rmtree(item, ignore_errors=True)
    with contextlib.suppress(OSError):
        checkpoint.rmdir()


def _empty(path: Path) -> None:
    """Truncates a file before deletion: Google Drive's trash still counts towards the quota."""
    with contextlib.suppress(OSError):
        # A link shares its content with another name, such as a backup's.
        if path.is_file() and not path.is_symlink() and path.stat().st_nlink == 1:
            os.truncate(path, 0)


def _checksum(arrays: Arrays) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(np.ravel(arrays[name]).view(np.uint8).data, checksum)
    return checksum


def _reason(error: Exception) -> str:
    """A short reason. The storage layer's messages run to pages, with the cause near the start."""
    words = getattr(error, "strerror", None) or " ".join(str(error).split()) or repr(error)
    for cause in ("No space left on device", "Disk quota exceeded", "File too large"):
        if cause in words:
            return cause
    return words if len(words) < 120 else f"{words[:120]}..."
