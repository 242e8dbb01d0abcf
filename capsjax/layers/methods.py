"""The table of routing methods, and the `Method` of a user's own layer."""

import dataclasses
import inspect
from typing import Any

from flax import nnx

from capsjax.errors import CapsjaxError, unknown
from capsjax.importing import imported
from capsjax.layers.description import Method, first_iteration
from capsjax.layers.heinsen import HEINSEN
from capsjax.layers.inverted_attention import INVERTED_ATTENTION
from capsjax.layers.mixtures import EM, VB
from capsjax.layers.prototype import PROTOTYPE
from capsjax.layers.self_routed import SELF
from capsjax.layers.vector import ATTENTION, DYNAMIC, MODIFIED, STACKABLE, UNIFORM

__all__ = ["METHODS", "Method", "find_method"]

METHODS: dict[str, Method] = {
    method.name: method
    for method in (
        *(DYNAMIC, MODIFIED, UNIFORM, PROTOTYPE, HEINSEN),
        *(SELF, EM, VB, ATTENTION, INVERTED_ATTENTION),
    )
}

# What a user's class may set as class attributes, with the values that each may take.
TRAITS: dict[str, tuple[Any, ...] | None] = {
    "primary": ("squashed", "activated"),
    "matrix_poses": (True, False),
    "loss": ("margin", "spread", "cross_entropy"),
    "hidden_norm": (True, False),
    "iterations": None,  # any count
    "window": None,
}


def find_method(routing: str | type | Method) -> Method:
    """The method for a name in `METHODS`, for `module:Class`, or for a layer class.

    A user's class has the traits of the built-in layer that it extends, or else `Method`'s
    defaults. Class attributes named like the traits override them. A class with the keyword
    `init_length` starts its hidden layers as ours do.
    """
    if isinstance(routing, Method):
        return routing
    if not isinstance(routing, str):
        return _describe(routing)
    if routing in METHODS:
        return METHODS[routing]
    if ":" not in routing:
        raise CapsjaxError(f"{unknown('routing', routing, METHODS)} Name your own as module:Class.")
    return _describe(imported(routing, "routing"))


def _describe(layer: Any) -> Method:
    if not (isinstance(layer, type) and issubclass(layer, nnx.Module)):
        given = layer.__name__ if hasattr(layer, "__name__") else f"a {type(layer).__name__} object"
        raise CapsjaxError(f"A routing must be a subclass of flax.nnx.Module, and {given} is not.")
    name = f"{layer.__module__}:{layer.__qualname__}"
    base = next((m for m in METHODS.values() if issubclass(layer, m.layer)), Method(name, layer))
    if base.layer is layer and base.name in METHODS:
        return base

    # A subclass may compute anything, so what follows from the equations no longer holds.
    traits: dict[str, Any] = dict.fromkeys(("multiply_adds", "from_sums", "shared_couplings"))
    traits["sums_votes"] = False
    if "iterations" not in inspect.signature(base.layer.__init__).parameters:
        traits["control"] = first_iteration
    if Method(name, layer).scales_votes and not base.hidden_options:
        traits["hidden_options"] = STACKABLE
    for trait, choices in TRAITS.items():
        value = getattr(layer, trait, None)
        if value is None:
            continue
        if choices is not None and value not in choices:
            raise unknown(f"{layer.__name__}.{trait}", value, map(str, choices))
        if choices is None and (type(value) is not int or value < 1):
            raise CapsjaxError(
                f"{layer.__name__}.{trait} must be an integer of at least 1, not {value!r}."
            )
        traits[trait] = value
    return dataclasses.replace(base, name=name, layer=layer, **traits)
