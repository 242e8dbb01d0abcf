"""Keeps a second process out of a run folder, with neither `flock` nor atomic renames.

Each process writes its own claim file and then reads the others', so if two start together, at
least one sees the other. A claim from this machine is stale once its process has ended. One from
another machine is stale once its heartbeat stops, which we must watch for, since clocks differ.
`filelock.SoftFileLease` is not used: Colab's version needs a rename to clear a dead run's lease.
"""

import contextlib
import json
import logging
import os
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import Any, Self

import psutil

from capsjax.errors import CapsjaxError
from capsjax.runs.storage import write_durably, writing

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 2.0
PATIENCE_SECONDS = 20.0


class RunLock:
    """A context in which this process alone may write to `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._is_new = folder, not os.path.exists(folder)  # noqa: PTH110
        self._claim = folder / f".lock-{uuid.uuid4().hex}"
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        owner = {"machine": _machine(), "pid": os.getpid(), "born": _birth(os.getpid())}
        try:
            with writing(self._folder):
                self._folder.mkdir(parents=True, exist_ok=True)
                write_durably(self._claim, json.dumps(owner).encode() + b"\n")
            self._heart.start()
            for claim in set(self._folder.glob(f".lock-{'[0-9a-f]' * 32}")) - {self._claim}:
                self._clear(claim)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        if self._heart.is_alive():
            self._heart.join()
        with contextlib.suppress(OSError):
            self._claim.unlink()
            if self._is_new:
                self._folder.rmdir()  # only if the run has left nothing

    def check(self) -> None:
        """Raises if another process has taken the folder, as it may after a long stall here."""
        if not self._claim.exists():
            raise CapsjaxError(f"{self._folder} was removed, or another run has taken it over.")

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            # Opened anew each time: network file systems publish a change on closing.
            with contextlib.suppress(OSError), self._claim.open("r+b") as file:
                file.seek(len(file.readline()))
                file.write(uuid.uuid4().hex.encode())

    def _clear(self, claim: Path) -> None:
        content = _content(claim)
        try:
            owner = json.loads(content.partition(b"\n")[0])
        except ValueError:
            owner = {}
        if owner.get("machine") == _machine():
            alive = _birth(owner["pid"]) == owner["born"]
        else:
            alive = _is_beating(claim, content)
        if alive:
            who = f" (process {owner['pid']} on {owner['machine'][0]})" if owner else ""
            raise CapsjaxError(
                f"{self._folder} is in use by another run{who}. "
                "Wait for it, or choose another --workdir."
            )
        with writing(claim):
            claim.unlink(missing_ok=True)


def _is_beating(claim: Path, content: bytes) -> bool:
    logger.info("Watching another machine's lock for up to %.0f s.", PATIENCE_SECONDS)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline and claim.exists():
        if _content(claim) not in (content, b""):
            return True
        time.sleep(HEARTBEAT_SECONDS / 4)
    return False


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _machine() -> list[Any]:
    """Identifies the scope of a PID. A host name alone may be shared by clones and containers."""
    boot, namespace = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/ns/pid")
    inode = namespace.stat().st_ino if namespace.exists() else None
    return [socket.gethostname(), _content(boot).decode().strip(), inode]


def _birth(pid: int) -> int | None:
    """A process's start time, which detects a reused PID. None if the process has ended."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        # Counted from the boot, so that setting the clock does not move it.
        return round(100 * (process.create_time() - psutil.boot_time()))
    except psutil.Error:
        return None
