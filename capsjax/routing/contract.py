"""What every routing function returns, and the checks on what it is given."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.errors import CapsjaxError, unknown
from capsjax.fusion import is_split

RoutingPath = Literal["auto", "plain"]
PATHS = ("auto", "plain")


class RoutingOutput(NamedTuple):
    """The output capsules, and the couplings that produced them.

    Activations are the poses' lengths where a method has none of its own. Only self-routing
    without pose weights has no poses. Under `jit`, a field that is not used costs nothing.
    """

    poses: Float[Array, "*batch outputs out_dim"] | None
    activations: Float[Array, "*batch outputs"]
    couplings: Float[Array, "*batch inputs outputs"]


def check_shapes(poses: Array, activations: Array | None, **weights: tuple[Any, str]) -> None:
    """Checks that the arrays agree on every named axis.

    Each weight comes as `(array, "inputs in_dim ...")`, and is skipped if it is `None`. An axis
    written `#inputs` may also have size 1.
    """
    if poses.ndim < 2:
        raise CapsjaxError(f"poses must have axes [..., inputs, in_dim], not shape {poses.shape}.")
    if not jnp.issubdtype(poses.dtype, jnp.floating):
        raise CapsjaxError(f"poses must be floating-point, not {poses.dtype}: use astype.")
    if activations is not None and activations.shape != poses.shape[:-1]:
        raise CapsjaxError(
            f"activations must have axes [..., inputs] = {poses.shape[:-1]}, as the poses do, "
            f"not shape {activations.shape}."
        )
    _check_axes(
        weights, {"inputs": (poses.shape[-2], "poses"), "in_dim": (poses.shape[-1], "poses")}
    )


def _check_axes(arrays: Mapping[str, tuple[Any, str]], known: dict[str, tuple[int, str]]) -> None:
    for name, (array, axes) in arrays.items():
        if array is None:
            continue
        layout = f"[{', '.join(axes.replace('#', '').split())}]"
        shape = getattr(array, "shape", None)
        if shape is None or len(shape) != len(axes.split()):
            given = f"a {type(array).__name__}" if shape is None else f"shape {shape}"
            raise CapsjaxError(f"{name} must be an array with axes {layout}, not {given}.")
        for axis, size in zip(axes.split(), shape, strict=True):
            if axis.startswith("#") and size == 1:
                continue
            axis = axis.lstrip("#")
            expected, source = known.setdefault(axis, (size, name))
            if size != expected:
                raise CapsjaxError(
                    f"{name} has axes {layout} and shape {shape}, "
                    f"but {axis} is {expected} in {source}."
                )


def check_squash(squash: object) -> None:
    if not callable(squash):
        raise CapsjaxError(f"squash must be a function, such as exp_squash, not {squash!r}.")


def check_votes(poses: Array, weights: Array, activations: Array | None) -> None:
    """`check_shapes` for the methods whose only weights make the votes, and may be shared."""
    inputs = "" if getattr(weights, "ndim", None) == 3 else "inputs "
    check_shapes(poses, activations, weights=(weights, f"{inputs}in_dim outputs out_dim"))


def with_leading_axes(name: str, array: Array, leading: tuple[int, ...], **axes: int) -> Array:
    """`array`, which must end in `axes`, with all of the poses' leading axes.

    It may have none of those, or all, with size 1 where it is shared. With only some, broadcasting
    could align the wrong ones.
    """
    shape, count = (*leading, *axes.values()), array.ndim - len(axes)
    sizes = zip(array.shape[:count], leading, strict=False)
    fits = count in (0, len(leading)) and all(size == 1 or size == full for size, full in sizes)
    if not fits or array.shape[count:] != tuple(axes.values()):
        names = ", ".join(axes)
        raise CapsjaxError(
            f"{name} must have axes [..., {names}] = {shape}, or [{names}] alone, "
            f"not shape {array.shape}."
        )
    return jnp.broadcast_to(array, shape)


def check_weights(weights: Any, kind: type) -> None:
    """Checks that a method with several weights got its own named tuple."""
    if not isinstance(weights, kind):
        raise CapsjaxError(
            f"weights must be a capsjax.routing.{kind.__name__}, not {type(weights).__name__}."
        )


def check_iterations(iterations: int) -> int:
    """Returns `iterations`, which must be a Python integer: reverse mode needs a static count."""
    if isinstance(iterations, bool) or not isinstance(iterations, Integral) or iterations < 1:
        raise CapsjaxError(
            f"iterations must be a Python integer of at least 1 (static under jit), "
            f"not {iterations!r}."
        )
    return int(iterations)


def takes_plain_path(path: RoutingPath, poses: Array) -> bool:
    """For the fast paths that merge the batch into another axis, which an explicit mesh refuses."""
    return check_path(path) == "plain" or is_split(poses)


def check_path(path: RoutingPath) -> RoutingPath:
    """Returns `path`, which must be one of `PATHS`."""
    if path not in PATHS:
        raise unknown("path", path, PATHS)
    return path
