"""Defers Ctrl-C, SIGTERM and SIGHUP until the run has saved."""

import signal
import threading
from typing import Any, NoReturn, Self


class StopRequest:
    """A context in which those signals only set `signal`. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.signal = 0
        self._former: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # only it may set handlers
            under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            for number in [signal.SIGINT, signal.SIGTERM] + [signal.SIGHUP] * (not under_nohup):
                self._former[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._former.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: object) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number


def stop_as(number: int) -> NoReturn:
    """Exits as the signal would have."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
