"""Changes a config by dotted key, as `--config.KEY=VALUE` does."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from capsjax.config.limits import check_limits
from capsjax.config.schema import Config
from capsjax.config.validation import ConfigLike, flatten, parse, type_of

_OPTIONS = "model.routing_options"
_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}


def override(config: ConfigLike, changes: Mapping[str, Any]) -> Config:
    """Returns `config` with `changes`, validated. Text is read as a command line's would be."""
    before = flatten(Config()) | flatten(config)
    values = dict(before)
    for key, value in changes.items():
        is_option = key.startswith(f"{_OPTIONS}.")
        if isinstance(value, str) and (is_option or type_of(key) is not str):
            value = _parsed(value)
        if is_option:
            values[_OPTIONS] = {**values[_OPTIONS], key.removeprefix(f"{_OPTIONS}."): value}
        else:
            values[key] = value
    changed = parse(values)
    check_limits(flatten(changed), stored=before)  # `config` may be a run's
    return changed


def _parsed(text: str) -> Any:
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    if size := re.fullmatch(r"(\d+)x(\d+)", text):
        return int(size[1]), int(size[2])
    for read in (int, json.loads, ast.literal_eval):
        try:
            return read(text)
        except (ValueError, SyntaxError, TypeError):
            continue
    return text
