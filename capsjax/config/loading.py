"""Finds and runs config files."""

import os
import runpy
import traceback
from pathlib import Path
from typing import Any

from capsjax.config.history import as_recipe
from capsjax.errors import CapsjaxError, unknown


def shipped_configs() -> dict[str, Path]:
    """The configs that come with capsjax, by name."""
    here = Path(__file__).parent
    # The build copies a checkout's configs/ into the wheel.
    folder = here / "shipped" if (here / "shipped").is_dir() else here.parents[1] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def load_config(name: str | os.PathLike[str]) -> Any:
    """Returns the ConfigDict of a config file, or of a shipped config such as "quickstart"."""
    path = _located(os.fspath(name))
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        config = get_config() if callable(get_config) else None
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        message = " ".join(str(error).split())
        place = f"{path}{lines[-1] if lines else ''}"
        raise CapsjaxError(f"{place}: {type(error).__name__}: {message}") from error
    if config is None:
        raise CapsjaxError(f"{path} must define get_config(), which returns the config.")
    return as_recipe(config)


def _located(name: str) -> Path:
    path, shipped = Path(name).expanduser(), shipped_configs()
    if path.is_file():
        return path
    if path.name != name:
        neighbours = sorted(map(str, path.parent.glob("*.py")))
        raise unknown("config file", name, neighbours or shipped)
    if name.removesuffix(".py") in shipped:
        return shipped[name.removesuffix(".py")]
    raise unknown("config", name, [*shipped, *map(str, Path().glob("*.py"))])
