"""A network's multiply-adds."""

import dataclasses
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from capsjax.models.heads import CapsuleHead
from capsjax.recipe.own_parts import OwnParts
from capsjax.routing.fast.primitives import agreement, weighted_sum
from capsjax.routing.votes import summed_votes
from capsjax.runs.record import Record

_SUMS_OVER_VOTES = {
    (each.__name__, inspect.getfile(each))
    for each in map(inspect.unwrap, (agreement, weighted_sum, summed_votes))
}


def multiply_adds(record: Record, own: OwnParts | None = None) -> int:
    """ProtoCaps' "FLOPs": the written equations' multiply-adds for one view, with no decoder.

    Convolutions and matrix products count, whichever path computes them. A user's own routing or
    network counts the products in its code, with our sums over votes counted as written.
    """
    model = dataclasses.replace(record.config.model, convolution="lax", test_flip=False)
    plain = dataclasses.replace(record, config=dataclasses.replace(record.config, model=model))
    blueprint = plain.blueprint(own)
    head = None if record.is_whole_network or (own and own.network) else blueprint.abstract.head
    routing = head.routing_multiply_adds() if isinstance(head, CapsuleHead) else None

    def traced(weights: Any, images: jax.Array) -> Any:
        network = blueprint.network(weights)
        if routing is not None and isinstance(network.head, CapsuleHead):
            primary = network.head.primary(network.backbone(network.aligned(images)))
            readout = network.readout
            return primary, readout and readout.layer(jnp.zeros((1, readout.size)))
        return network(images)

    image = jax.ShapeDtypeStruct((1, *record.preprocessing.network_shape), jnp.float32)
    return traced_multiply_adds(traced, blueprint.shapes, image) + (routing or 0)


def traced_multiply_adds(function: Callable[..., Any], *arguments: Any) -> int:
    return _products(jax.make_jaxpr(function)(*arguments).jaxpr, {}, set(), 1)


class _Origin(NamedTuple):
    """Follows one value through casts and into calls."""

    identity: object
    repeats: int  # how many times it is computed


def _products(
    jaxpr: core.Jaxpr, given: Mapping[Any, _Origin], voted: set[tuple[_Origin, ...]], repeats: int
) -> int:
    """Multiply-adds of a jaxpr run `repeats` times. `voted` has the votes already counted."""
    origins, total = defaultdict(lambda: _Origin(object(), repeats), given), 0
    for equation in jaxpr.eqns:
        name, parameters = equation.primitive.name, equation.params
        parts = list(core.jaxprs_in_params(parameters))
        inputs = [origins[x if isinstance(x, core.Var) else id(x)] for x in equation.invars]
        shapes = [*map(_shape, (*equation.invars, *equation.outvars))]
        if name == "convert_element_type":
            origins[equation.outvars[0]] = inputs[0]
        elif name == "dot_general":
            contracted = parameters["dimension_numbers"][0][0]
            total += repeats * math.prod(shapes[-1]) * math.prod(shapes[0][x] for x in contracted)
        elif name == "conv_general_dilated":
            out_channels = shapes[1][parameters["dimension_numbers"].rhs_spec[0]]
            total += repeats * math.prod(shapes[-1]) * math.prod(shapes[1]) // out_channels
        elif name == "jit" and _is_sum_over_votes(parts[0]):
            # These kernels never form the votes. Count as the equations do: votes once, then each
            # sum.
            summed = shapes[1][-1] if parameters["name"] == "agreement" else shapes[0][-2]
            votes, pair = math.prod(shapes[-1]) * summed, tuple(inputs[:2])
            formed = 0 if pair in voted else max(each.repeats for each in pair)
            voted.add(pair)
            total += votes * (formed * shapes[0][-1] + repeats)
        else:
            times = repeats * parameters.get("length", 1)
            inner = [_products(x, _passed(equation, x, inputs), voted, times) for x in parts]
            total += max(inner) if name == "cond" else sum(inner)
    return total


def _is_sum_over_votes(jaxpr: core.Jaxpr) -> bool:
    return (jaxpr.debug_info.func_name, jaxpr.debug_info.func_filename) in _SUMS_OVER_VOTES


def _passed(equation: core.JaxprEqn, part: core.Jaxpr, inputs: list[_Origin]) -> dict[Any, _Origin]:
    """The arguments of an inner program that keep one value throughout."""
    if equation.primitive.name != "scan":
        is_call = len(part.invars) == len(inputs) and equation.primitive.name != "while"
        return dict(zip(part.invars, inputs, strict=True)) if is_call else {}
    # Scanned inputs have one more axis than the body sees. The constants precede the carry.
    whole, carried = (
        sum(len(_shape(x)) == len(_shape(y)) for x, y in zip(outer, inner, strict=True))
        for outer, inner in ((equation.invars, part.invars), (equation.outvars, part.outvars))
    )
    return dict(zip(part.invars[: whole - carried], inputs, strict=False))


def _shape(variable: Any) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())
