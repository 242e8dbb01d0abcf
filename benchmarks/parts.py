"""Runs benchmarks in processes of their own, which free their memory."""

import contextlib
import subprocess
import sys
from collections.abc import Mapping, Sequence

import psutil


def run_parts(parts: Mapping[str, Sequence[str]], seconds: float | None = None) -> list[str]:
    """One after another. Returns those that failed, or were stopped after so many `seconds`."""
    failed = []
    for title, arguments in parts.items():
        print(f"\n## {title}\n", flush=True)
        process = subprocess.Popen([sys.executable, "-m", *arguments])
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            # A worker that outlived its part would share the card with the next one.
            for each in [process, *psutil.Process(process.pid).children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        if process.wait():
            failed.append(title)
    return failed
