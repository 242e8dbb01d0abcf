"""From a JAX function to an ONNX model, one primitive at a time. Loops are unrolled."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import onnx
from jax.extend.core import Literal

from capsjax.runs.export.graph import Graph, Tensor, Untranslatable, Value
from capsjax.runs.export.operators import REWRITES, RULES

# Primitives that only wrap a program, and the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def translate(
    function: Callable[[Any], Mapping[str, Any]], input_name: str, form: jax.ShapeDtypeStruct
) -> onnx.ModelProto:
    """`function` maps an array, whose first axis is symbolic, to outputs by name."""
    program, forms = jax.make_jaxpr(function, return_shape=True)(form)
    graph = Graph(input_name, form)
    values = dict(zip(sorted(forms), _program(graph, program, [graph.input]), strict=True))
    # A caller may take the outputs by position: "scores" first, with or without the others.
    return graph.model({name: (values[name], forms[name]) for name in sorted(forms)[::-1]})


def _program(graph: Graph, program: Any, inputs: Sequence[Value]) -> list[Value]:
    body, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    given = [*map(np.asarray, constants), *inputs]
    values = dict(zip([*body.constvars, *body.invars], given, strict=True))

    def read(variable: Any) -> Value:
        form: Any = variable.aval
        is_literal = isinstance(variable, Literal)
        return np.asarray(variable.val, form.dtype) if is_literal else values[variable]

    for equation in body.eqns:
        try:
            results = _equation(graph, equation, [*map(read, equation.invars)])
        except Untranslatable:
            results = [graph.missing(equation.primitive.name)] * len(equation.outvars)
        values.update(zip(equation.outvars, results, strict=True))
    return [*map(read, body.outvars)]


def _equation(graph: Graph, equation: Any, inputs: list[Value]) -> Sequence[Value]:
    name, parameters = equation.primitive.name, equation.params
    forms, results = ([x.aval for x in each] for each in (equation.invars, equation.outvars))
    if name in _CALLS:
        return _program(graph, parameters[_CALLS[name]], inputs)
    if name == "platform_index":  # the last branch is the default, which has no CPU tuning
        return [np.array(len(parameters["platforms"]) - 1, np.int32)]
    if name == "cond" and not isinstance(inputs[0], Tensor):
        return _program(graph, parameters["branches"][int(inputs[0])], inputs[1:])
    if name == "scan":
        return _scan(graph, inputs, forms, results, **parameters)
    if _is_folded(name, inputs, results):
        found = equation.primitive.bind(*inputs, **parameters)
        return [np.asarray(x) for x in jax.tree.leaves(found)]
    if name in REWRITES:
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in forms]
        return _program(
            graph, jax.make_jaxpr(partial(REWRITES[name], **parameters))(*shapes), inputs
        )
    if name in RULES:
        return [RULES[name](graph, inputs, forms, results[0], **parameters)]
    raise Untranslatable


def _is_folded(name: str, inputs: Sequence[Value], results: Sequence[Any]) -> bool:
    """Whether to evaluate a constant primitive now. Floats are left to `Graph`'s own folding."""
    sizes = [size for form in results for size in form.shape]
    if any(isinstance(x, Tensor) for x in inputs) or any(map(jax.export.is_symbolic_dim, sizes)):
        return False
    if name == "dim_as_value" or any(jnp.issubdtype(x.dtype, jax.dtypes.extended) for x in results):
        return False
    is_known = name in RULES or name in REWRITES
    return not (is_known and all(jnp.issubdtype(x.dtype, jnp.floating) for x in results))


def _scan(
    graph: Graph,
    inputs: Sequence[Value],
    forms: Sequence[Any],
    results: Sequence[Any],
    *,
    jaxpr: Any,
    length: Any,
    reverse: bool,
    **_: Any,
) -> list[Value]:
    if jax.export.is_symbolic_dim(length):
        raise Untranslatable
    # Scanned inputs have one more axis than the body sees. The constants precede the carry.
    whole = sum(x.ndim == y.ndim for x, y in zip(forms, jaxpr.in_avals, strict=True))
    carried = sum(x.ndim == y.ndim for x, y in zip(results, jaxpr.out_avals, strict=True))
    constants, carry = inputs[: whole - carried], inputs[whole - carried : whole]
    stacked: list[list[Value]] = [[] for _ in results[carried:]]
    direction = -1 if reverse else 1
    for step in range(length)[::direction]:
        rows = [graph("Gather", x, np.array(step)) for x in inputs[whole:]]
        outputs = _program(graph, jaxpr, [*constants, *carry, *rows])
        carry = outputs[:carried]
        for stack, row in zip(stacked, outputs[carried:], strict=True):
            stack.append(graph("Unsqueeze", row, [0]))
    return [*carry, *(graph("Concat", *stack[::direction], axis=0) for stack in stacked)]
