"""Checks a config against the schema, and converts it to frozen dataclasses."""

import dataclasses
import functools
import json
import os
import re
from collections.abc import Iterator, Mapping
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import numpy as np
from ml_collections import ConfigDict
from pydantic import TypeAdapter

from capsjax.config.schema import LOSSES, MOST_OPTION, OPTIONS, TASKS, Config, has_volume_axes
from capsjax.errors import CapsjaxError, unknown
from capsjax.importing import is_import

ConfigLike = Config | ConfigDict | Mapping[str, Any]

_UNIONS = (Union, UnionType)  # the same type from Python 3.14 on
_WORDS = {bool: "true or false", str: "text"}


def validate(config: ConfigLike) -> Config:
    """Returns `config` as frozen dataclasses. Keys that it lacks take their defaults.

    Raises:
        CapsjaxError: for the first unknown key or bad value.
    """
    parsed = parse(config)
    check_limits(parsed)
    return parsed


def parse(config: ConfigLike) -> Config:
    """`validate` without the upper limits, which do not apply to a stored run."""
    values = {key: _checked(key, value) for key, value in flatten(config).items()}
    result = _assembled(Config, flatten(Config()) | values)
    _check_combinations(result)
    return result


def check_limits(config: Config, stored: Config | None = None) -> None:
    """Refuses a number beyond its limit, unless the `stored` run has it too."""
    values, kept = settings(config), settings(stored) if stored else {}
    for key, value in values.items():
        if value == kept.get(key):
            continue
        if key in LIMITS and np.max(value or 0) > LIMITS[key]:
            raise CapsjaxError(f"{key} must be at most {LIMITS[key]:,}, not {value}.")
        is_ours = key.startswith(OPTIONS) and not is_import(config.model.routing)
        if is_ours and type(value) in (int, float) and not 0 < value <= MOST_OPTION:
            raise CapsjaxError(f"{key} must be above 0 and at most {MOST_OPTION:,}, not {value}.")


def settings(config: Config) -> dict[str, Any]:
    """`flatten`, with a dotted key for each routing option too."""
    values = flatten(config)
    options = values.pop(OPTIONS)
    return values | {f"{OPTIONS}.{name}": value for name, value in options.items()}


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
    # The right name in the wrong section is a likelier mistake than a misspelling.
    namesakes = [known for known in _TYPES if known.split(".")[-1] == key.split(".")[-1]]
    raise unknown("config key", key, namesakes or _TYPES)


def _leaves(section: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.type):
            yield from _leaves(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


_TYPES: dict[str, Any] = {key: field.type for key, field in _leaves(Config)}
LIMITS: dict[str, int] = {key: x.metadata["most"] for key, x in _leaves(Config) if x.metadata}


def _assembled(section: Any, values: dict[str, Any], prefix: str = "") -> Any:
    fields = {}
    for field in dataclasses.fields(section):
        key = prefix + field.name
        fields[field.name] = (
            values[key] if key in _TYPES else _assembled(field.type, values, f"{key}.")
        )
    return section(**fields)


def _checked(key: str, value: Any) -> Any:
    kind = type_of(key)
    try:
        plain = _plain(value)
        is_list = get_origin(kind) is tuple and not isinstance(plain, tuple)
        return _adapter(kind).validate_python((plain,) if is_list else plain)
    except (ValueError, TypeError):
        choices = get_args(kind)[0] if get_origin(kind) in _UNIONS else kind
        if get_origin(choices) is Literal:
            raise unknown(key, value, get_args(choices)) from None
        raise CapsjaxError(f"{key} must be {_described(kind)}, not {value!r}.") from None


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config={"strict": True, "allow_inf_nan": False})


def _plain(value: Any) -> Any:
    """Converts NumPy numbers, whole floats, paths and lists to types that strict checks accept."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    if isinstance(value, Mapping):
        return json.loads(json.dumps(dict(value)))  # as it will be read back from the run folder
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _described(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in _UNIONS:
        return ", or ".join(map(_described, arguments))
    if origin is Annotated:
        return arguments[-1]
    if origin is tuple:
        return f"{'a list' if arguments[1] is ... else 'a pair'}, each {_described(arguments[0])}"
    if origin is dict:
        return "a dict of numbers, text and booleans"
    return _WORDS.get(kind, "None")


def _check_combinations(config: Config) -> None:
    data, model, train = config.data, config.model, config.train
    if data.fold is not None and data.fold >= (data.folds or 0):
        raise CapsjaxError(f"data.fold counts from 0, and must be below data.folds ({data.folds}).")
    try:
        b"a".decode(data.encoding or "ascii", "ignore")
    except (LookupError, ValueError):
        raise CapsjaxError(
            f"Unknown data.encoding {data.encoding!r}. Use a name such as cp1251, gbk or shift_jis."
        ) from None
    axes = re.sub(r"=[1-9]\d*", "", data.axes).split(",")
    space = sorted(name for name in axes if name not in ("channels", "depth"))
    if data.axes and (space not in (["length"], ["height", "width"]) or len({*axes}) < len(axes)):
        raise CapsjaxError(
            f"data.axes is {data.axes!r}. List an example's axes in their order, as in "
            "length,channels or channels,height,width, or for a flat row height=28,width=28."
        )
    if model.backbone == "convnet3d" and not has_volume_axes(data.axes):
        raise CapsjaxError(
            "convnet3d reads arrays of volumes that have no channel axis. State their axes, as in "
            "data.axes=depth,height,width, or choose another model.backbone."
        )
    if train.loss not in (None, *LOSSES) and not is_import(train.loss):
        raise unknown("train.loss", train.loss, [*LOSSES, "module:function"])
    if train.task not in (None, *TASKS) and not is_import(train.task):
        raise unknown("train.task", train.task, [*TASKS, "module:Class"])
    if train.batch_size % train.accumulate:
        raise CapsjaxError(
            f"train.accumulate ({train.accumulate}) must divide "
            f"train.batch_size ({train.batch_size})."
        )
    if train.target_accuracy and train.best_by not in (None, "accuracy", "balanced_accuracy"):
        raise CapsjaxError(
            "train.target_accuracy needs train.best_by=accuracy or balanced_accuracy."
        )
    if train.schedule == "steps" and not train.decay_epochs:
        raise CapsjaxError("train.schedule=steps needs train.decay_epochs, such as 150,250.")
    names = [recipe.get("name") for recipe in train.recipes]
    for name, recipe in zip(names, train.recipes, strict=True):
        is_named = isinstance(name, str) and name.isidentifier() and names.count(name) == 1
        is_number = isinstance(recipe.get("if_below", 1), int | float)
        if not (is_named and is_number and recipe.get("by", "loss") == "loss"):
            raise CapsjaxError(
                f"The recipe {name!r} needs a word of its own as its name. Its if_below, if it has "
                "one, must be a number, and its by must be 'loss'."
            )
    for key in ("decoder", "spatial_transformer"):
        if model.freeze_backbone and train.views and getattr(model, key):
            raise CapsjaxError(f"model.{key} needs the pixels in every step: set train.views=None.")
    if model.freeze_backbone and not (model.pretrained or train.init_from):
        raise CapsjaxError(
            "model.freeze_backbone would keep random weights: "
            "set model.pretrained or train.init_from, or turn it off."
        )
