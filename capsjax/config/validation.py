"""Checks a config against the schema, once, at the door."""

import dataclasses
import json
import math
import numbers
import os
from collections.abc import Mapping
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from ml_collections import ConfigDict

from capsjax.config.limits import check_limits
from capsjax.config.schema import LOSSES, Config
from capsjax.errors import CapsjaxError, unknown
from capsjax.importing import is_import

ConfigLike = Config | ConfigDict | Mapping[str, Any]

_UNIONS = (Union, UnionType)  # which Python 3.14 has made one
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def validate(config: ConfigLike) -> Config:
    """Returns `config` as frozen dataclasses. Keys that it lacks take their defaults.

    Raises:
        CapsjaxError: for the first unknown key or bad value.
    """
    parsed = parse(config)
    check_limits(flatten(parsed))
    return parsed


def parse(config: ConfigLike) -> Config:
    """`validate` without the upper limits, which do not bind a stored run."""
    values = flatten(config)
    for key, value in values.items():
        values[key] = _checked(key, value)
    result = _assembled(Config, values)
    _check_combinations(result)
    return result


def flatten(config: ConfigLike, prefix: str = "") -> dict[str, Any]:
    """The values of a config by dotted key."""
    if isinstance(config, Config):
        config = dataclasses.asdict(config)
    if isinstance(config, ConfigDict):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise CapsjaxError(
            f"A config is a ConfigDict or a dict, not {type(config).__name__}. "
            "capsjax.load_config reads one from a file."
        )
    values = {}
    for name, value in config.items():
        key = f"{prefix}{name}"
        if key not in _TYPES and isinstance(value, Mapping | ConfigDict):
            values |= flatten(value, f"{key}.")
        else:
            values[key] = value.to_dict() if isinstance(value, ConfigDict) else value
    return values


def type_of(key: str) -> Any:
    """The declared type of a dotted key."""
    if key in _TYPES:
        return _TYPES[key]
    if members := [known for known in _TYPES if known.startswith(f"{key}.")]:
        raise CapsjaxError(f"{key} is a section: set one of its keys, such as {members[0]}.")
    # The right name in the wrong section is a nearer miss than any spelling.
    namesakes = [known for known in _TYPES if known.split(".")[-1] == key.split(".")[-1]]
    raise unknown("config key", key, namesakes or _TYPES)


def _leaf_types(section: Any, prefix: str = "") -> dict[str, Any]:
    types = {}
    for name, kind in get_type_hints(section, include_extras=True).items():
        if dataclasses.is_dataclass(kind):
            types |= _leaf_types(kind, f"{prefix}{name}.")
        else:
            types[prefix + name] = kind
    return types


_TYPES = _leaf_types(Config)


def _assembled(section: Any, values: dict[str, Any], prefix: str = "") -> Any:
    fields = {}
    for name, kind in get_type_hints(section).items():
        if dataclasses.is_dataclass(kind):
            fields[name] = _assembled(kind, values, f"{prefix}{name}.")
        elif prefix + name in values:
            fields[name] = values[prefix + name]
    return section(**fields)


def _checked(key: str, value: Any) -> Any:
    kind = type_of(key)
    try:
        return _converted(value, kind)
    except TypeError:
        options = get_args(kind) if get_origin(kind) in _UNIONS else [kind]
        if get_origin(options[0]) is Literal:
            raise unknown(key, value, get_args(options[0])) from None
        raise CapsjaxError(f"{key} must be {_described(kind)}, not {value!r}.") from None


def _converted(value: Any, kind: Any) -> Any:
    """Returns `value` as a plain Python `kind`, or raises TypeError."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in _UNIONS:
        for option in arguments:
            try:
                return _converted(value, option)
            except TypeError:
                continue
    elif origin is Annotated:
        if arguments[1].holds(number := _converted(value, arguments[0])):
            return number
    elif origin is Literal:
        if value in arguments:
            return value
    elif origin is tuple:
        items = value if isinstance(value, tuple | list) else [value]
        if arguments[1] is ... or len(items) == len(arguments):
            return tuple(_converted(item, arguments[0]) for item in items)
    elif origin is dict:
        if isinstance(value, Mapping):
            return json.loads(json.dumps(dict(value)))  # as the run folder will return it
    elif kind in (int, float):
        if _is_number(value) and (kind is float or value == int(value)):
            return kind(value)
    elif kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    elif isinstance(value, kind):
        return value
    raise TypeError


def _is_number(value: Any) -> bool:
    """Whether it is finite. `math.isfinite` overflows on a long integer."""
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_real and (value.bit_length() < 1024 if type(value) is int else math.isfinite(value))


def _described(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in _UNIONS:
        return ", or ".join(map(_described, arguments))
    if origin is Annotated:
        return f"{_WORDS[arguments[0]]} ({arguments[1].words})"
    if origin is tuple:
        return f"{'a list' if arguments[1] is ... else 'a pair'}, each {_described(arguments[0])}"
    if origin is dict:
        return "a dict of numbers, text and booleans"
    return _WORDS.get(kind, "None")


def _check_combinations(config: Config) -> None:
    model, train = config.model, config.train
    if train.loss not in (None, *LOSSES) and not is_import(train.loss):
        raise unknown("train.loss", train.loss, [*LOSSES, "module:function"])
    if train.batch_size % train.accumulate:
        raise CapsjaxError(
            f"train.accumulate ({train.accumulate}) must divide "
            f"train.batch_size ({train.batch_size})."
        )
    if train.schedule == "steps" and not train.decay_epochs:
        raise CapsjaxError("train.schedule=steps needs train.decay_epochs, such as 150,250.")
    if model.freeze_backbone and not (model.pretrained or train.init_from):
        raise CapsjaxError(
            "model.freeze_backbone would keep random weights: "
            "set model.pretrained or train.init_from, or turn it off."
        )
