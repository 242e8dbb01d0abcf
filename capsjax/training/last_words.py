"""Prints one line when a job loses a process, in place of the pages that XLA prints.

XLA then aborts the other processes from C++, and offers Python no hook. So each process sends its
native error output through a small one, which runs this file and outlives it.
"""

import os
import signal
import subprocess
import sys
from typing import NoReturn

_OUR_MARK = b"capsjax has lost a process"
_MARKS = (
    _OUR_MARK,
    b"Polled an error from coordination",
    b"distributed service detected fatal",
    b"notice from coordination service: UNAVAILABLE",
)


def leave_last_words(line: str) -> None:
    """Has `line` printed if this process ends because another did."""
    sys.stderr.flush()
    # Python keeps the real stream, which a progress bar needs.
    sys.stderr = open(os.dup(2), "w", buffering=1, errors="backslashreplace")  # noqa: PTH123, SIM115
    source, sink = os.pipe()
    subprocess.Popen([sys.executable, "-I", "-S", __file__, line], stdin=source)
    os.dup2(sink, 2)
    for descriptor in (source, sink):
        os.close(descriptor)


def exit_with_last_words() -> NoReturn:
    """Ends at once: on a normal exit, JAX would wait minutes for the lost process."""
    os.write(2, _OUR_MARK + b"\n")
    os._exit(1)


def _relay(last_words: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # meant for the run
        signal.signal(number, signal.SIG_IGN)
    for line in sys.stdin.buffer:
        if any(mark in line for mark in _MARKS):
            print(last_words, file=sys.stderr, flush=True)
            sys.stdin.buffer.read()
        else:
            os.write(2, line)


if __name__ == "__main__":
    _relay(sys.argv[1])
