"""Shows capsjax's log to a person, without breaking a progress bar."""

import logging
import sys


class _Console(logging.Handler):
    def __init__(self, stdout_is_free: bool) -> None:
        super().__init__()
        self._stdout_is_free = stdout_is_free

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm.auto import tqdm

        warns = record.levelno >= logging.WARNING
        stream = sys.stdout if self._stdout_is_free and not warns else sys.stderr
        try:
            tqdm.write(f"{'Warning: ' if warns else ''}{record.getMessage()}", file=stream)
            stream.flush()
        except (OSError, UnicodeError):  # a closed pipe must not end a run
            self.handleError(record)


def show_log(*, stdout_is_free: bool = True) -> None:
    """Does nothing if the program has set a level on the "capsjax" logger, and so taken charge."""
    logger = logging.getLogger("capsjax")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
        logger.addHandler(_Console(stdout_is_free))
        logger.propagate = False
