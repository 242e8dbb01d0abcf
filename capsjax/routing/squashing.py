"""The functions that turn a vector's length into a number between 0 and 1."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.routing.numerics import length, widen

Squash = Callable[[Array], Array]


def squash(x: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
    """s·‖s‖/(1 + ‖s‖²) on the last axis (Sabour et al. 2017, Eq. 1), in float32 or better."""
    x = widen(x)
    norm = length(x)[..., None]
    return x * (norm / (1 + norm**2))


def exp_squash(x: Float[Array, "*batch dim"], eps: float = 1e-7) -> Float[Array, "*batch dim"]:
    """(1 − exp(−‖s‖))·s/(‖s‖ + ε) on the last axis (Hollósi et al. 2023, Eq. 11).

    Short vectors keep their length, where `squash` squares it. The result is float32 or better.
    """
    x = widen(x)
    norm = length(x)[..., None]
    return x * (-jnp.expm1(-norm) / jnp.where(norm > 0, norm + eps, 1))
