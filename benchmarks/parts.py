"""Runs benchmarks one after another, each in a process of its own, which frees its memory."""

import subprocess
import sys
from collections.abc import Mapping, Sequence


def run_parts(parts: Mapping[str, Sequence[str]]) -> None:
    """Runs `python -m` on each part's arguments. A part that fails does not stop the others."""
    failed = []
    for title, arguments in parts.items():
        print(f"\n## {title}\n", flush=True)
        if subprocess.run([sys.executable, "-m", *arguments]).returncode:
            failed.append(title)
    if failed:
        raise SystemExit(f"Failed: {'; '.join(failed)}.")
