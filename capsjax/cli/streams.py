"""The command's standard streams, which may be closed, full or in a narrow encoding."""

import contextlib
import io
import os
import signal
import sys
from collections.abc import Iterator

from capsjax.console import as_text
from capsjax.errors import CapsjaxError


@contextlib.contextmanager
def tolerant_streams() -> Iterator[None]:
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:  # closed before the command began
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        yield
    finally:
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:  # Python would try again as it exits, and change the exit status
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def show(result: object, end: str = "\n") -> None:
    """Prints a command's result. On a broken pipe, as under `| head`, exits as `cat` would."""
    try:
        print(as_text(str(result)), end=end, flush=True)
    except BrokenPipeError:
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:
        raise CapsjaxError(f"Cannot write to the standard output: {error.strerror}.") from error
