"""Imports a user's own code by its `module:name`."""

import importlib
import sys
from pathlib import Path
from typing import Any

from capsjax.errors import CapsjaxError, unknown


def is_import(name: str | None) -> bool:
    return name is not None and ":" in name


def imported(name: str, what: str, form: str = "Class") -> Any:
    """Imports `module:name` from the Python path or the current directory. `what` is for errors."""
    module_name, _, attributes = name.partition(":")
    parts = [*module_name.split("."), *attributes.split(".")]
    if not all(part.isidentifier() for part in parts) or module_name.endswith(".py"):
        raise CapsjaxError(
            f"Cannot read the {what} {name!r}: write module:{form}, such as mine:{form} for one "
            "in mine.py in the current directory."
        )
    # An installed command does not search the current directory, as `python` does.
    here = str(Path.cwd())
    sys.path.append(here)
    importlib.invalidate_caches()
    try:
        found = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise CapsjaxError(
            f"Cannot import the {what} {name!r}: no module named {error.name!r} is installed "
            f"or lies in the current directory, {here}."
        ) from error
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(here)]
    for part in attributes.split("."):
        if not hasattr(found, part):
            choices = [key for key, value in vars(found).items() if callable(value)]
            raise unknown(f"{form.lower()} in {module_name}:", part, choices)
        found = getattr(found, part)
    return found


def name_of(function: Any) -> str:
    """`module:name` if another process could import `function` by it, or else its bare name."""
    name = getattr(function, "__qualname__", type(function).__qualname__)
    module = getattr(function, "__module__", "__main__")
    is_importable = module != "__main__" and getattr(sys.modules.get(module), name, 0) is function
    return f"{module}:{name}" if is_importable else name
