"""The table of routing methods: what each needs from a network, and what it gives."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from flax import nnx

from capsjax.errors import CapsjaxError, unknown
from capsjax.importing import imported
from capsjax.layers import costs
from capsjax.layers.heinsen import HeinsenRouting
from capsjax.layers.mixtures import EMRouting, VBRouting
from capsjax.layers.prototype import PrototypeRouting
from capsjax.layers.self_routed import SelfRouting
from capsjax.layers.vector import AttentionRouting, DynamicRouting, ModifiedRouting, UniformRouting

__all__ = ["METHODS", "Method", "find_method"]


@dataclass(frozen=True, eq=False)
class Method:
    """A routing layer, and what a network must know to use it soundly.

    Attributes:
        name: The value of `model.routing`.
        layer: Built as `layer(in_capsules, in_dim, out_capsules, out_dim, *, rngs, **options)`.
        primary: Whether primary capsules are squashed vectors, or poses with activations.
        matrix_poses: Whether poses are square matrices, of one size in every layer.
        loss: The default loss.
        iterations: The default number of rounds, or `None` for a one-pass method.
        window: The default side of a hidden layer's window.
        hidden_norm: Whether batch normalisation of the poses follows each hidden layer.
        class_poses: Whether the class layer has poses. If not, it gets `out_dim=None`.
        hidden_options: Defaults of a hidden layer that differ from the layer's own.
        class_options: The same for the class layer.
        class_fixed: Options that the class layer has whatever the user sets.
        multiply_adds: `(in_capsules, in_dim, out_capsules, out_dim, iterations, final)` to the
            cost of the equations as written, for one set of inputs, or `None` if unknown.
    """

    name: str
    layer: type
    primary: Literal["squashed", "activated"] = "squashed"
    matrix_poses: bool = False
    loss: Literal["margin", "spread", "cross_entropy"] = "margin"
    iterations: int | None = None
    window: int = 3
    hidden_norm: bool = False
    class_poses: bool = True
    hidden_options: Mapping[str, Any] = field(default_factory=dict)
    class_options: Mapping[str, Any] = field(default_factory=dict)
    class_fixed: Mapping[str, Any] = field(default_factory=dict)
    multiply_adds: Callable[[int, int, int, int, int | None, bool], int | None] = costs.unknown

    def takes(self, option: str) -> bool:
        """Whether the layer has a keyword of this name, or takes any."""
        taken = inspect.signature(self.layer.__init__).parameters
        return option in taken or any(each.kind is each.VAR_KEYWORD for each in taken.values())


# `squash` squares a short vector's length, so stacked layers fade unless they start long.
_STACKABLE = {"init_length": 2.0}

METHODS: dict[str, Method] = {
    method.name: method
    for method in (
        Method(
            "dynamic",
            DynamicRouting,
            iterations=3,
            hidden_options=_STACKABLE,
            multiply_adds=costs.dynamic,
        ),
        Method(
            "modified",
            ModifiedRouting,
            iterations=3,
            hidden_options={**_STACKABLE, "squash": "squash"},
            multiply_adds=costs.modified,
        ),
        Method("uniform", UniformRouting, hidden_options=_STACKABLE, multiply_adds=costs.uniform),
        Method(
            "prototype",
            PrototypeRouting,
            primary="activated",
            loss="cross_entropy",
            window=1,
            hidden_norm=True,
            class_options={"activation": "softmax"},
            class_fixed={"residual": False},
            multiply_adds=costs.prototype,
        ),
        Method(
            "heinsen",
            HeinsenRouting,
            iterations=2,
            class_fixed={"normalize": False, "squash": "squash"},
            multiply_adds=costs.heinsen,
        ),
        Method(
            "self",
            SelfRouting,
            primary="activated",
            loss="cross_entropy",
            hidden_norm=True,
            class_poses=False,
            multiply_adds=costs.self_routing,
        ),
        Method(
            "em",
            EMRouting,
            primary="activated",
            matrix_poses=True,
            loss="spread",
            iterations=3,
            hidden_norm=True,
            multiply_adds=costs.mixture,
        ),
        Method(
            "vb",
            VBRouting,
            primary="activated",
            matrix_poses=True,
            loss="cross_entropy",
            iterations=3,
            multiply_adds=costs.mixture,
        ),
        Method(
            "attention", AttentionRouting, hidden_options=_STACKABLE, multiply_adds=costs.attention
        ),
    )
}

# What a user's class may set as class attributes, with the values that each may take.
_TRAITS: dict[str, tuple[Any, ...] | None] = {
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
    defaults. Class attributes named like the traits override them.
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

    traits = {}
    declared = inspect.signature(layer.__init__).parameters.get("iterations")
    if declared is not None and isinstance(declared.default, int):
        traits["iterations"] = declared.default
    for trait, choices in _TRAITS.items():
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
    return dataclasses.replace(base, name=name, layer=layer, multiply_adds=costs.unknown, **traits)
