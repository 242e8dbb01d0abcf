"""Capsule networks in JAX and Flax."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from capsjax.global_state import keeping_global_state
from capsjax.versions import ImportCheck

if TYPE_CHECKING:
    from capsjax import (
        analysis,
        config,
        conv,
        data,
        layers,
        losses,
        models,
        routing,
        tasks,
        testing,
        training,
    )
    from capsjax.config import default_config, load_config
    from capsjax.errors import CapsjaxError
    from capsjax.runs.export import export
    from capsjax.runs.loading import load
    from capsjax.search import train

__all__ = [
    "CapsjaxError",
    "analysis",
    "config",
    "conv",
    "data",
    "default_config",
    "export",
    "layers",
    "load",
    "load_config",
    "losses",
    "models",
    "routing",
    "tasks",
    "testing",
    "train",
    "training",
]

# Nothing is imported until it is used, so `capsjax.routing` costs little more than JAX.
_HOMES = {
    "CapsjaxError": "errors",
    "default_config": "config",
    "export": "runs.export",
    "load": "runs.loading",
    "load_config": "config",
    "train": "search",
}

sys.meta_path.insert(0, ImportCheck())


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with keeping_global_state():
        module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return list(__all__)
