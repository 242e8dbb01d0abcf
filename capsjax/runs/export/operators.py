"""JAX's primitives as ONNX operators, or rewritten in simpler primitives.

A rule takes the graph, the inputs, their shapes and types, the result's, and the primitive's
parameters.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.export
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from capsjax.runs.export.graph import Graph, Tensor, Untranslatable, Value

Rule = Callable[..., Value]
Inputs = Sequence[Value]
Forms = Sequence[Any]

_ELEMENTWISE = {
    **{x: x.capitalize() for x in ("add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min")},
    **{x: x.capitalize() for x in ("exp", "log", "sqrt", "pow", "erf", "sin", "cos")},
    **{x: x.capitalize() for x in ("floor", "ceil", "and", "or", "not")},
    "eq": "Equal",
    "lt": "Less",
    "gt": "Greater",
    "le": "LessOrEqual",
    "ge": "GreaterOrEqual",
}
_UNCHANGED = ("stop_gradient", "copy", "name", "xla_metadata_value", "sharding_constraint")


def _elementwise(operator: str) -> Rule:
    return lambda graph, inputs, *_, **__: graph(operator, *inputs)


def _reduction(operator: str) -> Rule:
    """Keeps the axes, then reshapes. Otherwise OpenVINO adds a later bias on the wrong axis."""
    return lambda graph, inputs, _, result, axes, **__: graph.reshape(
        graph(operator, inputs[0], axes, keepdims=1, noop_with_empty_axes=1), result.shape
    )


def _argmax(graph: Graph, inputs: Inputs, _: Forms, result: Any, axes: Any, **__: Any) -> Value:
    return graph.cast(graph("ArgMax", inputs[0], axis=axes[0], keepdims=0), result.dtype)


def _select(graph: Graph, inputs: Inputs, forms: Forms, _: Any) -> Value:
    if forms[0].dtype != bool:
        raise Untranslatable
    return graph("Where", inputs[0], inputs[2], inputs[1])


def _reshape(
    graph: Graph, inputs: Inputs, _: Forms, result: Any, dimensions: Any, **__: Any
) -> Value:
    return graph.reshape(graph.transpose(inputs[0], dimensions or ()), result.shape)


def _broadcast(
    graph: Graph, inputs: Inputs, forms: Forms, result: Any, broadcast_dimensions: Any, **_: Any
) -> Value:
    sizes = dict(zip(broadcast_dimensions, forms[0].shape, strict=True))
    shape = tuple(sizes.get(axis, 1) for axis in range(result.ndim))
    aligned = graph.reshape(inputs[0], shape)
    return aligned if shape == result.shape else graph("Expand", aligned, graph.shape(result.shape))


def _slice(
    graph: Graph,
    inputs: Inputs,
    forms: Forms,
    _: Any,
    start_indices: Any,
    limit_indices: Any,
    strides: Any,
) -> Value:
    axes = range(forms[0].ndim)
    limits = graph.shape(start_indices), graph.shape(limit_indices)
    return graph("Slice", inputs[0], *limits, axes, strides or [1] * len(axes))


def _dynamic_slice(graph: Graph, inputs: Inputs, forms: Forms, result: Any, **_: Any) -> Value:
    rows = [graph("Unsqueeze", graph.cast(x, np.int64), [0]) for x in inputs[1:]]
    return _window(graph, inputs[0], forms[0].shape, graph("Concat", *rows, axis=0), result.shape)


def _window(graph: Graph, value: Value, shape: Any, starts: Value, sizes: Any) -> Value:
    """Slices a window. As in JAX, one that would stick out is moved inside."""
    latest = graph.shape([whole - size for whole, size in zip(shape, sizes, strict=True)])
    starts = graph("Min", graph("Max", starts, [0]), latest)
    return graph("Slice", value, starts, graph("Add", starts, graph.shape(sizes)))


def _gather(
    graph: Graph,
    inputs: Inputs,
    forms: Forms,
    result: Any,
    dimension_numbers: Any,
    slice_sizes: Any,
    mode: lax.GatherScatterMode,
    **_: Any,
) -> Value:
    """Translates constant slices followed by constant indices, or computed rows per example."""
    (value, indices), shape, numbers = inputs, forms[0].shape, dimension_numbers
    rows = lax.GatherDimensionNumbers((result.ndim - 1,), (1,), (1,), (0,), (0,))
    if numbers == rows and mode == lax.GatherScatterMode.CLIP and slice_sizes[2] == shape[2]:
        return _rows_of_each(graph, value, indices, shape[1])
    if isinstance(indices, Tensor) or numbers.operand_batching_dims:
        raise Untranslatable
    latest = [shape[axis] - slice_sizes[axis] for axis in numbers.start_index_map]
    # Along the batch, the size is not known yet.
    latest = [np.iinfo(np.int32).max if jax.export.is_symbolic_dim(x) else x for x in latest]
    given, indices = indices, np.clip(indices, 0, np.array(latest, np.int64))
    if mode == lax.GatherScatterMode.FILL_OR_DROP and (indices != given).any():
        raise Untranslatable
    columns = dict(zip(numbers.start_index_map, np.moveaxis(indices, -1, 0), strict=True))
    picked = list(numbers.collapsed_slice_dims)
    sliced = [axis for axis in range(len(shape)) if axis not in picked]
    if any(np.ptp(columns[axis]) for axis in sliced if axis in columns):
        raise Untranslatable
    starts = [np.min(columns.get(axis, 0)) * (axis in sliced) for axis in range(len(shape))]
    sizes = [shape[axis] if axis in picked else size for axis, size in enumerate(slice_sizes)]
    value = _window(graph, value, shape, np.array(starts, np.int64), sizes)
    if picked:
        places = [columns.get(axis, np.zeros(indices.shape[:-1], int)) for axis in picked]
        table = np.stack(places, -1).astype(np.int64)
        value = graph("GatherND", graph.transpose(value, picked + sliced), table)
    offsets = list(numbers.offset_dims)
    order = [axis for axis in range(result.ndim) if axis not in offsets] + offsets
    value = graph.reshape(value, [result.shape[axis] for axis in order])
    return graph.transpose(value, np.argsort(order).tolist())


def _rows_of_each(graph: Graph, value: Value, indices: Value, length: int) -> Value:
    """Gathers different rows for each example, as a spatial transformer picks pixels."""
    inside = graph("Clip", graph.cast(indices, np.int64), np.array(0), np.array(length - 1))
    return graph("GatherND", value, inside, batch_dims=1)


def _pad(graph: Graph, inputs: Inputs, *_: Any, padding_config: Any) -> Value:
    before, after, between = zip(*padding_config, strict=True)
    if any(between):
        raise Untranslatable
    return graph("Pad", inputs[0], graph.shape([*before, *after]), inputs[1])


def _concatenate(graph: Graph, inputs: Inputs, forms: Forms, _: Any, dimension: int) -> Value:
    """Leaves out empty parts, which `jnp.pad` makes and ONNX Runtime mishandles."""
    parts = [x for x, form in zip(inputs, forms, strict=True) if form.shape[dimension] != 0]
    return graph("Concat", *(parts or inputs), axis=dimension)


def _reverse(graph: Graph, inputs: Inputs, *_: Any, dimensions: Any) -> Value:
    last, beyond = [-1] * len(dimensions), [np.iinfo(np.int64).min] * len(dimensions)
    return graph("Slice", inputs[0], last, beyond, dimensions, last)


def _product(
    graph: Graph, inputs: Inputs, forms: Forms, result: Any, dimension_numbers: Any, **_: Any
) -> Value:
    """`dot_general` as one MatMul, which every runtime has and tunes, unlike Einsum."""
    matrices = []
    for side, (value, form, summed, shared) in enumerate(
        zip(inputs, forms, *dimension_numbers, strict=True)
    ):
        free = [axis for axis in range(form.ndim) if axis not in (*summed, *shared)]
        groups = ([shared] if shared else []) + ([summed, free] if side else [free, summed])
        sizes = [math.prod(form.shape[axis] for axis in group) for group in groups]
        matrices.append(graph.reshape(graph.transpose(value, [*itertools.chain(*groups)]), sizes))
    return graph.reshape(graph("MatMul", *matrices), result.shape)


def _convolution(graph: Graph, inputs: Inputs, *_: Any, **parameters: Any) -> Value:
    if max(parameters["lhs_dilation"]) > 1 or parameters["batch_group_count"] > 1:
        raise Untranslatable
    images, kernel, output = parameters["dimension_numbers"]
    convolved = graph(
        "Conv",
        graph.transpose(inputs[0], images),
        graph.transpose(inputs[1], kernel),
        strides=parameters["window_strides"],
        pads=np.transpose(parameters["padding"]).ravel().tolist(),
        dilations=parameters["rhs_dilation"],
        group=parameters["feature_group_count"],
    )
    return graph.transpose(convolved, np.argsort(output).tolist())


def _pooling(combine: Callable[[Array, Array], Array], neutral: float) -> Callable[..., Array]:
    """Pools one axis at a time by combining shifted slices, which suits any axes and padding."""

    def pool(
        x: Array, window_dimensions: Any, window_strides: Any, padding: Any, **rest: Any
    ) -> Array:
        if max(*rest["base_dilation"], *rest["window_dilation"]) > 1:
            raise Untranslatable
        x = lax.pad(x, np.array(neutral, x.dtype), [(*ends, 0) for ends in padding])
        for axis, (size, stride) in enumerate(zip(window_dimensions, window_strides, strict=True)):
            span = x.shape[axis] - size + 1
            x, *others = [lax.slice_in_dim(x, k, k + span, stride, axis) for k in range(size)]
            for other in others:
                x = combine(x, other)
        return x

    return pool


def _power(x: Array, y: int) -> Array:
    return functools.reduce(jnp.multiply, [x if y > 0 else 1 / x] * abs(y) or [jnp.ones_like(x)])


def _log1p(x: Array, **_: Any) -> Array:
    """log(1 + x), by its series near 0, where 1 + x would round x away."""
    near = jnp.clip(x, -0.05, 0.05)
    series = near * (1 - near * (1 / 2 - near * (1 / 3 - near * (1 / 4 - near / 5))))
    return jnp.where(jnp.abs(x) < 0.05, series, jnp.log(1 + x))


def _digamma(x: Array, **_: Any) -> Array:
    """ψ(x) = ψ(x + 6) − Σ 1/(x + k), with the asymptotic series. For x > 0."""
    far = x + 6
    series = (
        jnp.log(far) - 1 / (2 * far) - (1 / 12 - (1 / 120 - 1 / (252 * far**2)) / far**2) / far**2
    )
    return series - sum(1 / (x + k) for k in range(6))


def _split(x: Array, sizes: Sequence[int], axis: int) -> list[Array]:
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [lax.slice_in_dim(x, start, end, axis=axis) for start, end in ends]


def _counting(dtype: Any, shape: Any, dimension: int, **_: Any) -> Array:
    if jax.export.is_symbolic_dim(shape[dimension]):
        raise Untranslatable
    return lax.broadcast_in_dim(np.arange(shape[dimension], dtype=dtype), shape, [dimension])


RULES: dict[str, Rule] = {
    **{name: _elementwise(operator) for name, operator in _ELEMENTWISE.items()},
    **{name: lambda _, inputs, *__, **___: inputs[0] for name in _UNCHANGED},
    **{f"reduce_{x}": _reduction(f"Reduce{x.capitalize()}") for x in ("sum", "max", "min", "prod")},
    # The signs hide GELU's approximation from OpenCV 5.1, which crashes once it has fused one.
    "tanh": lambda graph, inputs, *_, **__: graph("Neg", graph("Tanh", graph("Neg", *inputs))),
    "argmax": _argmax,
    "select_n": _select,
    "convert_element_type": lambda graph, inputs, _, out, **__: graph.cast(inputs[0], out.dtype),
    "reshape": _reshape,
    "squeeze": lambda graph, inputs, _, out, **__: graph.reshape(inputs[0], out.shape),
    "transpose": lambda graph, inputs, *_, permutation: graph.transpose(inputs[0], permutation),
    "concatenate": _concatenate,
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "pad": _pad,
    "rev": _reverse,
    "dot_general": _product,
    "conv_general_dilated": _convolution,
}

REWRITES: dict[str, Callable[..., Any]] = {
    "square": lambda x, **_: x * x,
    "integer_pow": _power,
    "rsqrt": lambda x, **_: 1 / jnp.sqrt(x),
    # ONNX Runtime's Sigmoid is coarse near 0, where a logarithm may follow.
    "logistic": lambda x, **_: 1 / (1 + jnp.exp(-x)),
    "log1p": _log1p,
    "expm1": lambda x, **_: jnp.tanh(x / 2) * (jnp.exp(x) + 1),
    "erfc": lambda x, **_: 1 - lax.erf(x),
    "digamma": _digamma,
    "ne": lambda x, y: ~(x == y),
    "is_finite": lambda x: jnp.abs(x) < np.inf,
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "reduce_or": lambda x, axes, **_: x.astype(np.float32).max(axes) > 0,
    "reduce_and": lambda x, axes, **_: x.astype(np.float32).min(axes) > 0,
    "reduce_window_max": _pooling(jnp.maximum, -np.inf),
    "reduce_window_sum": _pooling(jnp.add, 0),
    "iota": _counting,
    "split": _split,
    "stack": lambda *xs, axis: jnp.concatenate([jnp.expand_dims(x, axis) for x in xs], axis),
    "unstack": lambda x, axis: [
        part.squeeze(axis) for part in _split(x, [1] * x.shape[axis], axis)
    ],
}
