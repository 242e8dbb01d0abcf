"""Shows capsjax's log to a person, without breaking a progress bar."""

import contextlib
import logging
import re
import sys


class _Console(logging.Handler):
    def __init__(self, stdout_is_free: bool) -> None:
        super().__init__()
        self._stdout_is_free = stdout_is_free

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm.auto import tqdm

        warns = record.levelno >= logging.WARNING
        stream = sys.stdout if self._stdout_is_free and not warns else sys.stderr
        message = f"{'Warning: ' if warns else ''}{record.getMessage()}"
        if stream is not None:
            with contextlib.suppress(OSError, ValueError):  # a closed stream must not end a run
                tqdm.write(as_text(message), file=stream)
                stream.flush()


def show_log(*, stdout_is_free: bool = True) -> None:
    """Prints capsjax's log, unless the program has set a level on the "capsjax" logger itself."""
    logger = logging.getLogger("capsjax")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
        logger.addHandler(_Console(stdout_is_free))
        logger.propagate = False


def as_text(name: str) -> str:
    r"""Spells out the bytes of a file name that are not UTF-8, as in caf\xe9.png."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def as_line(name: str) -> str:
    """`as_text`, with line breaks and a terminal's control characters spelt out too."""
    return re.sub(r"[\0-\x1f\x7f-\x9f\u2028\u2029]", lambda x: repr(x[0])[1:-1], as_text(name))


def in_units(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
