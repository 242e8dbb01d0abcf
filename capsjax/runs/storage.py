"""Writes that survive a kill, a full disk, and file systems that cannot rename."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from capsjax.errors import CapsjaxError


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write `path` into one line."""
    try:
        yield
    except OSError as error:
        raise CapsjaxError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_durably(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_json(path: Path, value: Any) -> None:
    """Replaces `path`, such that `read_json` always finds the old value or the new one."""
    content = json.dumps(value, indent=2, ensure_ascii=False) + "\n"
    content = content.encode(errors="backslashreplace")  # JSON's escape, for a path's stray bytes
    spare = _spare(path)
    with writing(path):
        write_durably(spare, content)
        try:
            spare.replace(path)
        except OSError:
            write_durably(path, content)
            spare.unlink()


def read_json(path: Path) -> dict[str, Any]:
    problem = None
    for candidate in (path, _spare(path)):
        try:
            if isinstance(value := json.loads(candidate.read_bytes()), dict):
                return value
        except (OSError, ValueError) as error:
            problem = problem or error
    raise CapsjaxError(f"Cannot read {path}: {problem or 'it holds no JSON object'}.")


def check_ours(path: Path, is_ours: Callable[[bytes], bool], flag: str = "--output") -> None:
    """For a file that the user has not named: it may replace only what capsjax wrote."""
    with writing(path):
        if path.exists() and not (path.is_file() and is_ours(path.read_bytes())):
            raise CapsjaxError(
                f"This would replace {path}, which is not as capsjax wrote it. Move that file, or "
                f"choose another {flag}."
            )


def json_keys(content: bytes) -> set[str]:
    """The keys of a JSON object, and none for anything else."""
    try:
        return set(json.loads(content).keys())
    except (ValueError, AttributeError):
        return set()


def _spare(path: Path) -> Path:
    return path.with_name(f".{path.name}.new")
