"""`metrics.jsonl`, and its mirror for TensorBoard."""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any

from capsjax.runs.storage import writing

METRICS = "metrics.jsonl"
_OURS = ".capsjax"  # other programs' events may share the folder

Line = dict[str, Any]


def read_metrics(folder: Path) -> list[Line]:
    """The logged lines of a run, up to any that a kill has cut short."""
    return [line for line, _ in _lines_and_ends(folder / METRICS)]


class MetricsLog:
    """Appends to a run's log, after dropping the lines beyond `last_step`."""

    def __init__(self, folder: Path, last_step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter  # slow; only training needs it

        self._path = folder / METRICS
        kept = [pair for pair in _lines_and_ends(self._path) if pair[0]["step"] <= last_step]
        with writing(self._path):
            self._file = self._path.open("ab", buffering=0)
            self._file.truncate(kept[-1][1] if kept else 0)
            for stale in folder.glob(f"events.out.tfevents.*{_OURS}"):
                stale.unlink()
            self._events = EventsWriter(str(folder.resolve() / "events"), _OURS)
            for line, _ in kept:
                self._mirror(line)

    def append(self, line: Line) -> None:
        with writing(self._path):
            content = json.dumps(line).encode() + b"\n"
            while content:  # a nearly full disk may take only part
                content = content[self._file.write(content) :]
            self._mirror(line)
            self._events.flush()

    def sync(self) -> None:
        """Flushes the log to disk, which must happen before the checkpoint that follows it."""
        with writing(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
        with contextlib.suppress(OSError):  # `append` has reported it
            self._events.close()

    def _mirror(self, line: Line) -> None:
        from tensorboardX.proto import event_pb2

        event = event_pb2.Event(wall_time=time.time(), step=line["step"])  # pyright: ignore[reportAttributeAccessIssue]
        for name in sorted(line.keys() - {"step"}):
            event.summary.value.add(tag=name, simple_value=line[name])
        self._events.write_event(event)


def _lines_and_ends(path: Path) -> list[tuple[Line, int]]:
    found, end = [], 0
    for text in path.read_bytes().splitlines(keepends=True) if path.exists() else []:
        if not text.endswith(b"\n"):
            break
        end += len(text)
        with contextlib.suppress(ValueError):
            found.append((json.loads(text), end))
    return found
