"""Tuning by the platform that a program is compiled for, which an export need not be made on."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.export
from jaxtyping import Array, Float

from capsjax.fusion import is_split

Setting = TypeVar("Setting")
Result = TypeVar("Result")

# Tiles gain once there are enough examples to fill a vector and the votes outgrow the cache.
_LEAST_EXAMPLES = 8
_LEAST_VOTES = 2**21


def by_platform(route: Callable[[Setting], Result], *, cpu: Setting, default: Setting) -> Result:
    """`route(cpu)` on a CPU and `route(default)` elsewhere. Both are traced if they differ.

    Call it outside any loop: within one, a gradient would store the residuals of both.
    """
    if cpu == default:
        return route(cpu)
    return jax.lax.platform_dependent(cpu=partial(route, cpu), default=partial(route, default))


def suits_tiles(poses: Float[Array, "*batch inputs in_dim"], size: int) -> bool:
    """Whether a CPU should route in tiles, if one input's votes hold `size` numbers an example."""
    votes = math.prod(poses.shape[:-1]) * size
    if jax.export.is_symbolic_dim(votes) or is_split(poses):  # tiles rearrange the batch
        return False
    return math.prod(poses.shape[:-2]) >= _LEAST_EXAMPLES and votes >= _LEAST_VOTES
