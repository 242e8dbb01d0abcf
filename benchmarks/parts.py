"""Runs benchmarks in processes of their own, which free their memory."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence


def run_parts(parts: Mapping[str, Sequence[str]], deadline: float | None = None) -> list[str]:
    """One after another. Returns those that failed, or were stopped at the monotonic `deadline`."""
    failed = []
    for title, arguments in parts.items():
        print(f"\n## {title}\n", flush=True)
        if _finish(_start(arguments), deadline):
            failed.append(title)
    return failed


@contextlib.contextmanager
def in_background(parts: Sequence[Sequence[str]], deadline: float) -> Iterator[None]:
    """All at once. They have ended when the context does."""
    processes = [_start(arguments) for arguments in parts]
    try:
        yield
    finally:
        for process in processes:
            _finish(process, deadline)


def _start(arguments: Sequence[str]) -> subprocess.Popen:
    return subprocess.Popen([sys.executable, "-m", *arguments])


def _finish(process: subprocess.Popen, deadline: float | None) -> int:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(deadline and deadline - time.monotonic())
    process.kill()
    return process.wait()
