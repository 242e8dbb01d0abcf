"""Ambiguous data: loading stops, and prints the flags that select each possible reading."""

import itertools
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

from capsjax.config.schema import DataConfig
from capsjax.errors import CapsjaxError

Result = TypeVar("Result")
Keys = TypeVar("Keys", bound=DataConfig)
Readings = Mapping[str, Mapping[str, str]]
"""For each reading's description, the data keys that select it."""

_MOST_READINGS = 9


class MissingColumn(CapsjaxError):
    """A table lacks a column that it needs."""


class Unclear(CapsjaxError):
    """A question that only the user can answer."""

    def __init__(self, cause: str, readings: Readings) -> None:
        self.cause, self.readings = cause, dict(list(readings.items())[:_MOST_READINGS])
        answers = (
            f"[{number}] For {meaning}, add " + " ".join(_flag(key, x) for key, x in keys.items())
            for number, (meaning, keys) in enumerate(self.readings.items(), 1)
        )
        super().__init__(" ".join([cause, *answers]))


def _flag(key: str, value: str) -> str:
    return f"--config.{'train' if key == 'task' else 'data'}.{key}={shlex.quote(value)}"


def _open(question: Unclear, config: DataConfig) -> Readings:
    """The readings that remain possible: a stated task rules out those of any other task."""
    stated = getattr(config, "task", "")
    return {
        x: y for x, y in question.readings.items() if not stated or y.get("task", stated) == stated
    }


def every_reading(
    read: Callable[[Keys], Result], config: Keys
) -> Iterator[tuple[list[str], dict[str, str], Result | CapsjaxError]]:
    """For each way to answer the questions of `read`, yields (meanings, keys, result or error)."""
    try:
        yield [], {}, read(config)
    except Unclear as question:
        for meaning, keys in _open(question, config).items():
            if (answered := replace(config, **keys)) != config:
                for meanings, more, result in every_reading(read, answered):
                    yield [meaning, *meanings], {**keys, **more}, result
    except CapsjaxError as error:
        yield [], {}, error


def asking(read: Callable[[Keys], Result], config: Keys) -> Result:
    """`read(config)`. If it asks, only readings that work are offered, with all their keys."""
    try:
        return read(config)
    except Unclear as question:
        working, faults = {}, []
        for meaning, keys in _open(question, config).items():
            for meanings, more, result in every_reading(read, replace(config, **keys)):
                if not isinstance(result, CapsjaxError):
                    working[" and ".join([meaning, *meanings])] = {**keys, **more}
                    break
                faults.append((meaning, result))
        if working:
            asked, offered = ({*itertools.chain(*x.values())} for x in (question.readings, working))
            hint = " The label may be any column." * ("label_column" in offered - asked)
            raise Unclear(question.cause + hint, working) from None
        if len(faults) < 2:  # a lone reading was only a suggestion
            raise CapsjaxError(question.cause) from None
        are_same = len({str(error) for _, error in faults}) == 1
        if are_same or all(isinstance(x, MissingColumn) for _, x in faults):  # whatever the answer
            raise faults[-1][1] from None
        raise CapsjaxError("{} For {}: {}".format(question.cause, *faults[0])) from None
