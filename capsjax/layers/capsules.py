"""Any routing method in its two roles: a convolutional layer, and the class layer."""

import inspect
import math
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from capsjax.conv.dispatch import check_method
from capsjax.errors import CapsjaxError
from capsjax.layers.description import Method, build_layer, layer_options
from capsjax.layers.methods import find_method
from capsjax.layers.options import cast, positive
from capsjax.layers.window_sums import window_sums
from capsjax.routing import RoutingOutput, Window, length
from capsjax.routing.masks import Mask, check_mask, gather_mask, kept
from capsjax.routing.numerics import activations_or_ones
from capsjax.routing.votes import INIT_LENGTH
from capsjax.routing.windows import PerAxis

_INPUTS_A_CLASS = 12.8  # of the network that the recipes were tuned on, whose gain is 1
_SPACES = {1: "length, ", 2: "height, width, ", 3: "depth, height, width, "}

# A user's network names its routings in code, where a stored run's migration cannot reach them.
METHOD_FINDER: ContextVar[Callable[[Any], Method]] = ContextVar("finder", default=find_method)


class ConvCapsules(nnx.Module):
    """Routes every window of a map of capsules, with weights shared across positions.

    The layer sees the types of every cell of a window as its inputs, ordered by row, column and
    type. One that treats windows in its own way defines `route_map(poses, activations, window)`.
    `window`, `stride`, `padding` and `upsample` are as in `Window`, and set the map's axes.
    `convolution` is `conv2d`'s method, for the routings whose sum over a window is a convolution.
    """

    def __init__(
        self,
        method: Method | str | type,
        in_types: int,
        in_dim: int,
        out_types: int,
        out_dim: int,
        *,
        window: PerAxis | Window,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        upsample: PerAxis = 1,
        options: Mapping[str, Any] | None = None,
        convolution: str = "auto",
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        method = METHOD_FINDER.get()(method)
        if (is_whole := isinstance(window, Window)) and (stride, padding, upsample) != (1, 0, 1):
            raise CapsjaxError("A Window has its own stride, padding and upsample: set them there.")
        check_method(convolution)
        self.window = window if is_whole else Window(window, stride, padding, upsample)
        self.in_shape, self.out_shape = (in_types, in_dim), (out_types, out_dim)
        self.activated, self.convolution = method.primary == "activated", convolution
        self.kind, self.routes_maps = method.layer, method.routes_maps
        sizes = (math.prod(self.window.sides) * in_types, in_dim, out_types, out_dim)
        self.layer = build_layer(
            method, sizes, options or {}, defaults=method.hidden_options, dtype=dtype, rngs=rngs
        )

    def __call__(
        self,
        poses: Float[Array, "batch *space types in_dim"],
        activations: Float[Array, "batch *space types"] | None = None,
        *,
        mask: Bool[Array, "batch *space types"] | None = None,
    ) -> RoutingOutput:
        """The output map: every field has the leading axes [batch, *new_space]."""
        _check_map(poses, activations, self.in_shape, self.window.axes)
        mask = check_mask(poses, mask)
        if activations is None and self.activated:
            # Before the padding, which must stay inactive.
            activations = activations_or_ones(poses, None)
        method = find_method(type(self.layer))  # a caller may have replaced the layer
        if self.routes_maps if method.layer is self.kind else method.routes_maps:
            route = _masked(self.layer.route_map, mask)
            return route(poses, activations, self.window)
        if method.from_sums and self.layer.path == "auto":
            return self._by_sums(method.from_sums, poses, mask)
        inputs = jax.tree.map(self.window.gather, (poses, activations))
        inputs += (gather_mask(self.window, mask),)
        leading = inputs[0].shape[:-2]
        # One batch axis, so that a user's layer need handle no more.
        flat = jax.tree.map(lambda x: jax.lax.collapse(x, 0, len(leading)), inputs)
        out = _route(self.layer, self.out_shape, *flat)
        return jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]), out)

    def _by_sums(self, from_sums: Callable[..., Any], poses: Array, mask: Mask) -> RoutingOutput:
        layer, inputs = self.layer, math.prod(self.window.sides) * self.in_shape[0]
        poses = kept(cast(poses * layer.gain, layer.dtype), mask)
        sums = window_sums(poses, layer.weights[...], self.window, self.convolution)
        out, row = from_sums(layer, jax.lax.collapse(sums, 0, -2))
        out, row = out.reshape(sums.shape), row.reshape(*sums.shape[:-2], 1, sums.shape[-2])
        couplings = kept(row.repeat(inputs, axis=-2), gather_mask(self.window, mask))
        return RoutingOutput(out, length(out), couplings)


class ClassCapsules(nnx.Module):
    """Routes a whole map of capsules to one capsule a class. Activations are the class scores.

    `needs_poses` says that the caller will use the class poses, as a decoder does.

    With few classes or many inputs, one update moves the sums of votes so far that all class
    capsules saturate. `scale_votes` gives the sums the same pace at every size.
    """

    def __init__(
        self,
        method: Method | str | type,
        in_shape: tuple[int, ...],
        in_dim: int,
        classes: int,
        out_dim: int,
        *,
        options: Mapping[str, Any] | None = None,
        needs_poses: bool = False,
        scale_votes: bool = False,
        dtype: DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        method = METHOD_FINDER.get()(method)
        if needs_poses and not method.class_poses:
            raise CapsjaxError(
                f"The class layer of the routing {method.name!r} has no poses for a decoder to "
                "read: turn the decoder off, or choose another routing."
            )
        self.in_shape = (*in_shape, in_dim)
        self.out_shape = (classes, out_dim if method.class_poses else None)
        sizes = (math.prod(in_shape), in_dim, *self.out_shape)
        self.gain, options = 1.0, dict(options or {})
        if scale_votes and method.scales_votes:
            self.gain = _INPUTS_A_CLASS * classes / sizes[0]
            chosen = layer_options(method, options, method.class_options)
            start = chosen.get("init_length", INIT_LENGTH)
            options["init_length"] = positive("init_length", start) / self.gain
        self.layer = build_layer(
            method,
            sizes,
            options,
            defaults=method.class_options,
            fixed=method.class_fixed,
            dtype=dtype,
            rngs=rngs,
        )

    def __call__(
        self,
        poses: Float[Array, "batch *space types in_dim"],
        activations: Float[Array, "batch *space types"] | None = None,
        *,
        mask: Bool[Array, "batch *space types"] | None = None,
    ) -> RoutingOutput:
        """The class capsules. The couplings' inputs are ordered by row, column and type."""
        _check_map(poses, activations, self.in_shape, len(self.in_shape) - 2)
        inputs = (
            poses if self.gain == 1 else self.gain * poses,
            activations,
            check_mask(poses, mask),
        )
        flat = jax.tree.map(lambda x: jax.lax.collapse(x, 1, poses.ndim - 1), inputs)
        return _route(self.layer, self.out_shape, *flat)


def _check_map(
    poses: Array, activations: Array | None, trailing: tuple[int, ...], axes: int
) -> None:
    space = _SPACES.get(axes, "")
    if poses.ndim != 3 + axes or poses.shape[-len(trailing) :] != trailing:
        raise CapsjaxError(
            f"poses must have axes [batch, {space}types, in_dim] and end in {trailing}, "
            f"not shape {poses.shape}."
        )
    if activations is not None and activations.shape != poses.shape[:-1]:
        raise CapsjaxError(
            f"activations must have axes [batch, {space}types] = {poses.shape[:-1]}, "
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
