"""Checks on a routing layer's sizes and options, which may come from a config file."""

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from capsjax.errors import CapsjaxError, unknown
from capsjax.routing.squashing import Squash, exp_squash, squash

_SQUASHES: dict[str, Squash] = {"squash": squash, "exp_squash": exp_squash}


def check_sizes(
    in_capsules: int, in_dim: int, out_capsules: int, out_dim: int
) -> tuple[int, int, int, int]:
    """Returns a layer's four sizes, which must be counts."""
    sizes = (in_capsules, in_dim, out_capsules, out_dim)
    for name, size in zip(("in_capsules", "in_dim", "out_capsules", "out_dim"), sizes, strict=True):
        if isinstance(size, bool) or not isinstance(size, Integral) or size < 1:
            raise CapsjaxError(f"{name} must be an integer of at least 1, not {size!r}.")
    return sizes


def positive(name: str, value: Any) -> float:
    """Returns an option that must be a finite number above 0."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise CapsjaxError(f"The routing option {name} must be a number above 0, not {value!r}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    """Returns an option that must be a boolean: the string "false" would count as true."""
    if not isinstance(value, bool):
        raise CapsjaxError(f"The routing option {name} must be True or False, not {value!r}.")
    return value


def choice(name: str, value: Any, choices: Iterable[str]) -> Any:
    """Returns an option that must be one of `choices`."""
    if value not in list(choices):
        raise unknown(name, value, choices)
    return value


def find_squash(given: Squash | str) -> Squash:
    """A squashing function, from itself or its name."""
    return given if callable(given) else _SQUASHES[choice("squash", given, _SQUASHES)]


def cast(poses: Array, dtype: DTypeLike | None) -> Array:
    """The poses in a layer's `dtype`, which then decides the type of the routing's products."""
    return jnp.asarray(poses, dtype)
