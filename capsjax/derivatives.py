"""A hand-written gradient that, unlike one from `jax.custom_vjp`, leaves forward mode working."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Flat = Callable[..., Sequence[jax.Array]]
Linear = Callable[[jax.Array], jax.Array]


def with_gradient(function: Callable[..., Any], gradient: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, whose reverse pass is `gradient(*arguments, cotangent)`.

    The arguments are floating-point arrays, or trees of them, and `gradient` returns a tuple of the
    same form. Nothing else is kept for it. Forward mode differentiates `function` itself.
    """

    def call(*arguments: Any) -> Any:
        # Derivatives are traced later, outside any context that sets the precision.
        precision = jax.config.values["jax_default_matmul_precision"]
        both = (partial(_at_precision, precision, each) for each in (function, gradient))
        return _joined(*both)(*varying_alike(*arguments))

    return call


def varying_alike(*arrays: Any) -> Any:
    """The same trees of arrays. Under `shard_map`, all then vary over the devices that any does.

    A loop's state needs that, and it tells JAX to sum the devices' hand-written gradients.
    """
    zero = sum(jnp.zeros_like(x, shape=()) for x in jax.tree.leaves(arrays))
    return jax.tree.map(lambda x: x + jnp.asarray(zero, x.dtype), arrays)


def with_transpose(function: Linear, transpose: Linear) -> Linear:
    """The linear `function`, whose reverse pass is `transpose(cotangent)`."""
    return with_gradient(function, lambda _, cotangent: (transpose(cotangent),))


def _at_precision(precision: str | None, function: Callable[..., Any], *arguments: Any) -> Any:
    with jax.default_matmul_precision(precision):
        return function(*arguments)


def _joined(function: Callable[..., Any], gradient: Callable[..., Any]) -> Callable[..., Any]:
    wrapped = jax.custom_jvp(function)

    @wrapped.defjvp
    def _(arguments: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        out = wrapped(*arguments)
        (points, inputs), (results, outputs) = jax.tree.flatten(arguments), jax.tree.flatten(out)

        def forward(*flat: jax.Array) -> list[jax.Array]:
            both = (inputs.unflatten(x) for x in (flat[: len(points)], flat[len(points) :]))
            return jax.tree.leaves(jax.jvp(function, *both)[1])

        def backward(*flat: jax.Array) -> list[jax.Array]:
            at, cotangent = flat[: len(points)], flat[len(points) :]
            found = jax.tree.leaves(gradient(*inputs.unflatten(at), outputs.unflatten(cotangent)))
            return [x.astype(point.dtype) for x, point in zip(found, at, strict=True)]

        types = tuple(jax.typeof(x) for x in results)
        operands = (*points, *jax.tree.leaves(tangents))
        changes = _derivative.bind(*operands, forward=forward, backward=backward, types=types)
        return out, outputs.unflatten(changes)

    return wrapped


# The derivative at some points, applied to as many tangents. Reverse mode transposes it.
_derivative = Primitive("derivative")
_derivative.multiple_results = True


def _apply(*operands: jax.Array, forward: Flat, **_: Any) -> Sequence[jax.Array]:
    return forward(*operands)


def _transposed(cotangents: Any, *operands: Any, backward: Flat, **_: Any) -> list[Any]:
    count = len(operands) // 2
    gradients = backward(*operands[:count], *map(ad.instantiate_zeros, cotangents))
    wanted = zip(gradients, operands[count:], strict=True)
    return [None] * count + [x if ad.is_undefined_primal(at) else None for x, at in wanted]


def _differentiated(operands: Any, tangents: Any, *, forward: Flat, **_: Any) -> Any:
    return jax.jvp(forward, tuple(operands), tuple(map(ad.instantiate_zeros, tangents)))


def _mapped(operands: Any, axes: Any, *, forward: Flat, backward: Flat, **_: Any) -> Any:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    operands = [
        batching.bdim_at_front(x, axis, size) for x, axis in zip(operands, axes, strict=True)
    ]
    forward, backward = jax.vmap(forward), jax.vmap(backward)
    types = tuple(jax.make_jaxpr(forward)(*operands).out_avals)
    changes = _derivative.bind(*operands, forward=forward, backward=backward, types=types)
    return changes, [0] * len(changes)


_derivative.def_impl(_apply)
_derivative.def_abstract_eval(lambda *_, types, **__: types)
mlir.register_lowering(_derivative, mlir.lower_fun(_apply))
ad.primitive_transposes[_derivative] = _transposed
ad.primitive_jvps[_derivative] = _differentiated
batching.primitive_batchers[_derivative] = _mapped
