"""Explains a JAX and a Flax that do not import together, with the command that fixes it."""

import importlib
import shlex
import sys

from capsjax.errors import CapsjaxError
from capsjax.global_state import keeping_global_state

# As in pyproject.toml. An editable install's metadata would be out of date.
JAX = ">=0.10.2,<=0.12.1"
FLAX = "==0.12.12" if sys.version_info >= (3, 12) else "==0.12.8"

_ON_JAX = ("conv", "data", "derivatives", "fusion", "losses", "routing")
_ON_FLAX = (
    "analysis",
    "layers",
    "models",
    "recipe",
    "runs",
    "search",
    "tasks",
    "testing",
    "training",
)
_NEEDS = {f"capsjax.{part}": "jax" for part in _ON_JAX} | {
    f"capsjax.{part}": "flax.nnx" for part in _ON_FLAX
}


class BrokenPackages(CapsjaxError, ImportError):
    """JAX or Flax is missing, or does not import."""


class ImportCheck:
    """Imports JAX or Flax just before a part of capsjax that needs it. It finds no module itself.

    On `sys.meta_path` it also sees `from capsjax.layers import ...`, which `__getattr__` does not.
    """

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name not in _NEEDS or sys.modules.get(_NEEDS[name]):
            return
        try:
            with keeping_global_state():
                importlib.import_module(_NEEDS[name])
        except Exception as error:  # Flax uses JAX's internals, so it may be of any type
            raise BrokenPackages(_advice(error)) from None


def _advice(error: Exception) -> str:
    from importlib import metadata  # imported late, to keep `capsjax --help` fast

    def version(name: str) -> str | None:
        return next((each.version for each in metadata.distributions(name=name)), None)

    # A GPU's plugin works only with the jaxlib of its own version, so it must move with it.
    plugins = ",".join(each for each in ("cuda12", "cuda13") if version(f"jax-{each}-plugin"))
    jax = f"jax[{plugins}]" if plugins else "jax"
    command = shlex.join([sys.executable, "-m", "pip", "install", jax + JAX, "flax" + FLAX])
    found = " and ".join(f"{name} {version(name) or '(missing)'}" for name in ("jax", "flax"))
    cause = " ".join(f"{type(error).__name__}: {error}".split())
    return f"{found} do not import together ({cause}). Run this, then restart Python: {command}"
