"""Changes a config by dotted key, as `--config.KEY=VALUE` does."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from capsjax.config.schema import OPTIONS, Config
from capsjax.config.validation import ConfigLike, check_limits, flatten, parse, type_of

_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}
_MAY_BE_EMPTY = {key for key, default in flatten(Config()).items() if default == ""}


def override(config: ConfigLike, changes: Mapping[str, Any]) -> Config:
    """Returns `config` with `changes`, validated. Strings are parsed as on the command line."""
    values = flatten(Config()) | flatten(config)
    for key, value in changes.items():
        is_option = key.startswith(f"{OPTIONS}.")
        if isinstance(value, str) and (is_option or type_of(key) is not str):
            value = _parsed(value)
        elif key in _MAY_BE_EMPTY and value in (None, "None"):
            value = ""
        if is_option:
            values[OPTIONS] = {**values[OPTIONS], key.removeprefix(f"{OPTIONS}."): value}
        else:
            values[key] = value
    changed = parse(values)
    # a Config may be a stored run's
    check_limits(changed, stored=config if isinstance(config, Config) else None)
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
