"""Tuning by the platform that a program is compiled for, which an export need not be made on."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax

Setting = TypeVar("Setting")
Result = TypeVar("Result")


def by_platform(route: Callable[[Setting], Result], *, cpu: Setting, default: Setting) -> Result:
    """`route(cpu)` on a CPU and `route(default)` elsewhere. Both are traced if they differ.

    Call it outside any loop: within one, a gradient would store the residuals of both.
    """
    if cpu == default:
        return route(cpu)
    return jax.lax.platform_dependent(cpu=partial(route, cpu), default=partial(route, default))
