"""Runs a JAX function in NumPy, in the time that it takes to trace it.

XLA needs seconds to compile a routing's gradient, however small the arrays. Use `interpret` in
place of `jax.jit` for expected values and for checks of the mathematics alone. Whatever depends on
the compiler (fast paths, underflow, bfloat16, devices, memory) still needs `jax.jit`.
"""

import jax
import numpy as np
import scipy.special
from jax.extend.core import Literal


def interpret(function):
    def run(*arguments, **keywords):
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments, **keywords)
        with np.errstate(all="ignore"):  # as in XLA, a branch that is not selected may hold NaN
            results = _evaluate(program, *jax.tree.leaves((arguments, keywords)))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return run


def _evaluate(program, *arguments):
    jaxpr, constants, values = (
        getattr(program, "jaxpr", program),
        getattr(program, "consts", ()),
        {},
    )

    def read(variables):
        return [
            np.asarray(x.val, x.aval.dtype) if isinstance(x, Literal) else values[x]
            for x in variables
        ]

    def write(variables, arrays):
        for variable, array in zip(variables, arrays, strict=True):
            is_key = jax.dtypes.issubdtype(variable.aval.dtype, jax.dtypes.prng_key)
            values[variable] = array if is_key else np.asarray(array, variable.aval.dtype)
            assert values[variable].shape == variable.aval.shape

    write([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments])
    for equation, spent in _needed(jaxpr):
        primitive, inputs = equation.primitive, read(equation.invars)
        if primitive.name in _ELEMENTWISE:
            out = _ELEMENTWISE[primitive.name](*inputs)
        elif primitive.name == "scan":
            out = _scan(equation, inputs)
        else:  # What has no rule here goes to XLA, which is only slower.
            out = _RULES.get(primitive.name, primitive.bind)(*inputs, **equation.params)
        write(equation.outvars, out if primitive.multiple_results else [out])
        for variable in spent:
            del values[variable]
    return read(jaxpr.outvars)


def _needed(jaxpr):
    """The equations that the results depend on, each with the variables that it is last to read."""

    def variables(atoms):
        return {x for x in atoms if not isinstance(x, Literal)}

    equations, used = [], variables(jaxpr.outvars)
    for equation in reversed(jaxpr.eqns):
        if used.intersection(equation.outvars):
            equations.append((equation, variables(equation.invars) - used))
            used |= variables(equation.invars)
    return reversed(equations)


def _broadcast(x, shape, broadcast_dimensions, **_):
    new = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new), shape)


def _dot(x, y, dimension_numbers, preferred_element_type, **_):
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    shared = dict(zip((*y_summed, *y_batch), (*x_summed, *x_batch), strict=True))
    x_axes, y_axes = list(range(x.ndim)), [shared.get(n, x.ndim + n) for n in range(y.ndim)]
    kept = [*x_batch, *(axis for axis in x_axes + y_axes if axis not in shared.values())]
    x, y = (np.asarray(each, preferred_element_type) for each in (x, y))
    return np.einsum(x, x_axes, y, y_axes, kept, optimize=x.size > 1000)


def _pad(x, fill, padding_config):
    for axis, (before, after, between) in enumerate(padding_config):
        places = before + (between + 1) * np.arange(x.shape[axis])
        size = before + x.shape[axis] + between * max(x.shape[axis] - 1, 0) + after
        x, inside = np.moveaxis(x, axis, 0), (places >= 0) & (places < size)
        padded = np.full((size, *x.shape[1:]), fill)
        padded[places[inside]] = x[inside]
        x = np.moveaxis(padded, 0, axis)
    return x


def _scan(equation, arguments):
    """The body sees what is scanned or stacked with one axis fewer. The carry is next to those."""
    body, length = equation.params["jaxpr"], equation.params["length"]
    whole, carried = (
        sum(x.aval.ndim == seen.ndim for x, seen in zip(outer, inner, strict=True))
        for outer, inner in [(equation.invars, body.in_avals), (equation.outvars, body.out_avals)]
    )
    constants, carry = arguments[: whole - carried], arguments[whole - carried : whole]
    stacks = [np.empty(x.aval.shape, x.aval.dtype) for x in equation.outvars[carried:]]
    for step in range(length)[:: -1 if equation.params["reverse"] else 1]:
        out = _evaluate(body, *constants, *carry, *(x[step] for x in arguments[whole:]))
        carry = out[:carried]
        for stack, x in zip(stacks, out[carried:], strict=True):
            stack[step] = x
    return [*carry, *stacks]


def _slice(x, start_indices, limit_indices, strides):
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


_ELEMENTWISE = {
    **{name: getattr(np, name) for name in ("abs", "add", "cos", "exp", "expm1", "log", "log1p")},
    **{name: getattr(np, name) for name in ("sign", "sin", "sqrt", "square", "tanh")},
    **{"eq": np.equal, "ge": np.greater_equal, "gt": np.greater, "is_finite": np.isfinite},
    **{"ne": np.not_equal, "le": np.less_equal, "lt": np.less},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
    **{"add_any": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide},
    **{"max": np.maximum, "min": np.minimum, "neg": np.negative, "pow": np.power},
    **dict.fromkeys(["convert_element_type", "copy", "name", "stop_gradient"], np.asarray),
    "digamma": scipy.special.digamma,
    "logistic": scipy.special.expit,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda at, *x: np.where(at, x[1], x[0]) if len(x) == 2 else np.choose(at, x),
}
_RULES = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *x, dimension: np.concatenate(x, dimension),
    "cond": lambda index, *x, branches, **_: _evaluate(branches[index], *x),
    "custom_jvp_call": lambda *x, call_jaxpr, **_: _evaluate(call_jaxpr, *x),
    "custom_vjp_call": lambda *x, call_jaxpr, **_: _evaluate(call_jaxpr, *x),
    "dot_general": _dot,
    "integer_pow": lambda x, y: x**y,
    "jit": lambda *x, jaxpr, **_: _evaluate(jaxpr, *x),
    "pad": _pad,
    "reduce_max": lambda x, axes, **_: x.max(tuple(axes)),
    "reduce_sum": lambda x, axes, **_: x.sum(tuple(axes)),
    "remat2": lambda *x, jaxpr, **_: _evaluate(jaxpr, *x),
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
}
