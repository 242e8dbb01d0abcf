"""Writes that survive a kill, a full disk, and file systems that cannot rename."""

import contextlib
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from capsjax.errors import CapsjaxError

LEDGER = ".capsjax-checksums"  # lists the files that capsjax has written into a folder


@contextlib.contextmanager
def writing(path: Path, mend: str = "") -> Iterator[None]:
    """Turns an `OSError` while writing `path` into a one-line `CapsjaxError`."""
    try:
        yield
    except OSError as error:
        raise CapsjaxError(f"Cannot write {path}: {error.strerror or error}.{mend}") from error


def write_durably(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def replace_files(files: Mapping[Path, bytes]) -> None:
    """Replaces all these files whole or, on a failure, leaves them and their folders as before."""
    files = {path.resolve() if path.is_symlink() else path: x for path, x in files.items()}
    with contextlib.ExitStack() as undo:
        for path, content in files.items():
            with writing(path):
                _check_place(path)
                for folder in reversed(path.parents):
                    if not folder.exists():
                        folder.mkdir(exist_ok=True)
                        undo.callback(_quietly, folder.rmdir)
                undo.callback(_quietly, _spare(path).unlink)
                write_durably(_spare(path), content)
                _quietly(shutil.copymode, path, _spare(path))
        undo = undo.pop_all()  # from here on, a spare may be the only complete copy of a file
    former: dict[Path, bytes | None] = {}
    try:
        for path, content in files.items():
            with writing(path):
                former[path] = path.read_bytes() if path.exists() else None
                try:
                    _spare(path).replace(path)
                except OSError:
                    write_durably(path, content)
                    _spare(path).unlink()
    except CapsjaxError:
        with undo:
            for path in files:
                _quietly(_spare(path).unlink)  # first, to make room
            for path, old in former.items():
                _quietly(path.unlink) if old is None else _quietly(write_durably, path, old)
        raise


def as_json(value: Any) -> bytes:
    content = json.dumps(value, indent=2, ensure_ascii=False) + "\n"
    return content.encode(errors="backslashreplace")  # JSON's escape, for a path's stray bytes


def write_json(path: Path, value: Any) -> None:
    """Replaces `path`, such that `read_json` always finds the old value or the new one."""
    replace_files({path: as_json(value)})


def read_json(path: Path) -> dict[str, Any]:
    problem = None
    for candidate in (path, _spare(path)):
        try:
            if isinstance(value := json.loads(candidate.read_bytes()), dict):
                return value
        except (OSError, ValueError) as error:
            problem = problem or error
    raise CapsjaxError(f"Cannot read {path}: {problem or 'it holds no JSON object'}.")


def check_writable(path: Path, mend: str = "Choose another --output.") -> None:
    """Raises early if `replace_files` would fail at `path`. It creates no folder."""
    with writing(path, f" {mend}"):
        with tempfile.TemporaryFile(buffering=0, dir=_check_place(path)) as probe:
            probe.write(b"\0")  # a full disk still takes an empty file
        if path.exists() and not os.access(path, os.W_OK):
            raise OSError("it is read-only")


def check_ours(path: Path, is_ours: Callable[[bytes], bool], flag: str = "--output") -> None:
    """Refuses to replace a file that capsjax did not write, at a path the user did not name."""
    with writing(path):
        if path.exists() and not (path.is_file() and is_ours(path.read_bytes())):
            raise CapsjaxError(
                f"This would replace {path}, which is not as capsjax wrote it. Move that file, or "
                f"choose another {flag}."
            )


def checksum(content: bytes) -> bytes:
    return b"%08x" % zlib.crc32(content)


def read_ledger(folder: Path) -> set[bytes]:
    with writing(ledger := folder / LEDGER):
        return set(ledger.read_bytes().split() if ledger.exists() else ())


def json_keys(content: bytes) -> set[str]:
    """The keys of a JSON object, and none for anything else."""
    try:
        return set(json.loads(content).keys())
    except (ValueError, AttributeError):
        return set()


def _check_place(path: Path) -> Path:
    """Refuses a path that is a folder or a device. Returns its nearest existing parent folder."""
    for each in (path, _spare(path)):
        if each.exists() and not each.is_file():
            raise OSError(f"{each} is {'a folder' if each.is_dir() else 'no plain file'}")
    if not (folder := next(filter(Path.exists, path.absolute().parents))).is_dir():
        raise OSError(f"{folder} should be a folder, and it is a file")
    return folder


def _quietly(action: Callable[..., object], *arguments: object) -> None:
    with contextlib.suppress(OSError):
        action(*arguments)


def _spare(path: Path) -> Path:
    return path.parent / f".{path.name}.new"
