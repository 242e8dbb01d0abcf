"""Any routing method in its two roles: a convolutional layer, and the class layer."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from capsjax.errors import CapsjaxError, unknown
from capsjax.layers.methods import Method, find_method
from capsjax.routing import RoutingOutput, Window
from capsjax.routing.masks import Mask, check_mask, gather_mask
from capsjax.routing.numerics import activations_or_ones

_NOT_OPTIONS = ("rngs", "dtype")


class ConvCapsules(nnx.Module):
    """Routes every window of a map of capsules, with weights shared across positions.

    The layer sees `window² · in_types` inputs, ordered by row, column and type. A layer that
    treats windows in its own way defines `route_map(poses, activations, window)`.
    """

    def __init__(
        self,
        method: Method | str | type,
        in_types: int,
        in_dim: int,
        out_types: int,
        out_dim: int,
        *,
        window: int,
        stride: int = 1,
        padding: int = 0,
        options: Mapping[str, Any] | None = None,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        method = find_method(method)
        self.window = Window(window, stride, padding)
        self.in_shape, self.out_shape = (in_types, in_dim), (out_types, out_dim)
        self.activated = method.primary == "activated"
        sizes = (window**2 * in_types, in_dim, out_types, out_dim)
        self.layer = build_layer(
            method, sizes, options or {}, defaults=method.hidden_options, dtype=dtype, rngs=rngs
        )

    def __call__(
        self,
        poses: Float[Array, "batch height width types in_dim"],
        activations: Float[Array, "batch height width types"] | None = None,
        *,
        mask: Bool[Array, "batch height width types"] | None = None,
    ) -> RoutingOutput:
        """The output map: every field has the leading axes [batch, new_height, new_width]."""
        _check_map(poses, activations, self.in_shape)
        mask = check_mask(poses, mask)
        if activations is None and self.activated:
            # Before the padding, which must stay inactive.
            activations = activations_or_ones(poses, None)
        if hasattr(self.layer, "route_map"):
            route = _masked(self.layer.route_map, mask)
            return route(poses, activations, self.window)
        inputs = jax.tree.map(self.window.gather, (poses, activations))
        inputs += (gather_mask(self.window, mask),)
        leading = inputs[0].shape[:3]
        # One batch axis, so that a user's layer need handle no more.
        flat = jax.tree.map(lambda x: x.reshape(math.prod(leading), *x.shape[3:]), inputs)
        out = _route(self.layer, self.out_shape, *flat)
        return jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]), out)


class ClassCapsules(nnx.Module):
    """Routes a whole map of capsules to one capsule a class. Activations are the class scores.

    `needs_poses` says that the caller will use the class poses, as a decoder does.
    """

    def __init__(
        self,
        method: Method | str | type,
        in_shape: tuple[int, int, int],
        in_dim: int,
        classes: int,
        out_dim: int,
        *,
        options: Mapping[str, Any] | None = None,
        needs_poses: bool = False,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        method = find_method(method)
        if needs_poses and not method.class_poses:
            raise CapsjaxError(
                f"The class layer of the routing {method.name!r} has no poses for a decoder to "
                "read: turn the decoder off, or choose another routing."
            )
        self.in_shape = (*in_shape, in_dim)
        self.out_shape = (classes, out_dim if method.class_poses else None)
        sizes = (math.prod(in_shape), in_dim, *self.out_shape)
        self.layer = build_layer(
            method,
            sizes,
            options or {},
            defaults=method.class_options,
            fixed=method.class_fixed,
            dtype=dtype,
            rngs=rngs,
        )

    def __call__(
        self,
        poses: Float[Array, "batch height width types in_dim"],
        activations: Float[Array, "batch height width types"] | None = None,
        *,
        mask: Bool[Array, "batch height width types"] | None = None,
    ) -> RoutingOutput:
        """The class capsules. The couplings' inputs are ordered by row, column and type."""
        _check_map(poses, activations, self.in_shape)
        leading = (poses.shape[0], math.prod(self.in_shape[:3]))
        inputs = (poses, activations, check_mask(poses, mask))
        flat = jax.tree.map(lambda x: x.reshape(*leading, *x.shape[4:]), inputs)
        return _route(self.layer, self.out_shape, *flat)


def build_layer(
    method: Method,
    sizes: tuple[Any, ...],
    options: Mapping[str, Any],
    *,
    defaults: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    dtype: DTypeLike | None = None,
    rngs: nnx.Rngs,
) -> Any:
    """The method's layer. The user's `options` override a role's `defaults`, but not `fixed`."""
    named, takes_any = _keywords(method.layer)
    arguments = _chosen(method, options, defaults, fixed) | {"rngs": rngs}
    # A subclass of a built-in layer may hand its keywords on.
    if "dtype" in named or (takes_any and _inherits_dtype(method.layer)):
        arguments["dtype"] = dtype
    try:
        inspect.signature(method.layer.__init__).bind(None, *sizes, **arguments)
    except TypeError as error:
        raise CapsjaxError(
            f"Cannot build {method.layer.__name__}(in_capsules, in_dim, out_capsules, out_dim, "
            f"*, rngs, **options): {error}."
        ) from error
    return method.layer(*sizes, **arguments)


def layer_options(
    method: Method,
    options: Mapping[str, Any],
    defaults: Mapping[str, Any],
    fixed: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """What `build_layer` would build with: all the options that JSON holds, defaults included."""
    own = {
        name: default
        for name, default in _keywords(method.layer)[0].items()
        if name not in _NOT_OPTIONS and type(default) in (bool, int, float, str, type(None))
    }
    return own | _chosen(method, options, defaults, fixed)


def _keywords(layer: type) -> tuple[dict[str, Any], bool]:
    """The defaults of a layer's arguments after its four sizes, and whether it takes any other."""
    parameters = list(inspect.signature(layer.__init__).parameters.values())[1:]
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    named = positional[4:] + [p for p in parameters if p.kind is p.KEYWORD_ONLY]
    return {p.name: p.default for p in named}, any(p.kind is p.VAR_KEYWORD for p in parameters)


def _chosen(
    method: Method,
    options: Mapping[str, Any],
    defaults: Mapping[str, Any] | None,
    fixed: Mapping[str, Any] | None,
) -> dict[str, Any]:
    named, takes_any = _keywords(method.layer)
    known = [name for name in named if name not in _NOT_OPTIONS]
    for name in options:
        if name in known or (takes_any and name not in _NOT_OPTIONS):
            continue
        if name == "iterations":
            raise CapsjaxError(
                f"The routing {method.name!r} makes one pass and has no iterations: "
                "leave model.iterations unset."
            )
        if not known:
            raise CapsjaxError(f"The routing {method.name!r} has no options, but got {name!r}.")
        raise unknown(f"{method.name} routing option", name, known)

    def accepted(given: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in given.items() if name in named or takes_any}

    rounds = {} if method.iterations is None else {"iterations": method.iterations}
    return accepted({**rounds, **(defaults or {})}) | dict(options) | accepted(fixed or {})


def _inherits_dtype(layer: type) -> bool:
    bases = (base for base in layer.__mro__ if "__init__" in vars(base))
    return any("dtype" in inspect.signature(base.__init__).parameters for base in bases)


def _check_map(poses: Array, activations: Array | None, trailing: tuple[int, ...]) -> None:
    if poses.ndim != 5 or poses.shape[-len(trailing) :] != trailing:
        raise CapsjaxError(
            f"poses must have axes [batch, height, width, types, in_dim] and end in {trailing}, "
            f"not shape {poses.shape}."
        )
    if activations is not None and activations.shape != poses.shape[:-1]:
        raise CapsjaxError(
            f"activations must have axes [batch, height, width, types] = {poses.shape[:-1]}, "
            f"not shape {activations.shape}."
        )


def takes_mask(call: Callable[..., Any]) -> bool:
    return "mask" in inspect.signature(call).parameters


def _masked(method: Any, mask: Mask) -> Callable[..., Any]:
    """A layer's method with the mask bound. A user's layer need take one only if there is one."""
    if mask is None:
        return method
    if not takes_mask(method):
        raise CapsjaxError(f"A mask was given, but {method.__qualname__} has no keyword `mask`.")
    return partial(method, mask=mask)


def _route(
    layer: Any,
    out_shape: tuple[int, int | None],
    poses: Array,
    activations: Array | None,
    mask: Mask,
) -> RoutingOutput:
    """Calls a layer, which may be a user's, and checks the form of its result."""
    out, name = _masked(layer.__call__, mask)(poses, activations), type(layer).__name__
    if not isinstance(out, RoutingOutput):
        raise CapsjaxError(
            f"{name} must return capsjax.routing.RoutingOutput(poses, activations, couplings), "
            f"not {type(out).__name__}."
        )
    (batch, inputs), (outputs, out_dim) = poses.shape[:2], out_shape
    expected = {
        "poses": ("[batch, outputs, out_dim]", out_dim and (batch, outputs, out_dim)),
        "activations": ("[batch, outputs]", (batch, outputs)),
        "couplings": ("[batch, inputs, outputs]", (batch, inputs, outputs)),
    }
    for part, (axes, shape) in expected.items():
        found = getattr(getattr(out, part), "shape", None)
        if found != shape:
            raise CapsjaxError(
                f"{name} must return {part} with axes {axes} = {shape}, not {found}."
            )
    return out
