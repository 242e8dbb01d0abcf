"""A network's multiply-adds."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from capsjax.models.heads import CapsuleHead
from capsjax.recipe.own_parts import OwnParts
from capsjax.runs.record import Record


def multiply_adds(record: Record, own: OwnParts | None = None) -> int:
    """ProtoCaps' "FLOPs": of the equations as written, for one view of an image, with no decoder.

    Convolutions and matrix products count, whichever path computes them. For a user's own routing
    or network, they are the products that its code makes.
    """
    model = dataclasses.replace(record.config.model, convolution="lax", test_flip=False)
    plain = dataclasses.replace(record, config=dataclasses.replace(record.config, model=model))
    blueprint = plain.blueprint(own)
    head = None if record.is_whole_network or (own and own.network) else blueprint.abstract.head
    routing = head.routing_multiply_adds() if isinstance(head, CapsuleHead) else None

    def traced(weights: Any, images: jax.Array) -> Any:
        network = blueprint.network(weights)
        if routing is not None and isinstance(network.head, CapsuleHead):
            return network.head.primary(network.features(images))
        return network(images)

    image = jax.ShapeDtypeStruct((1, *record.preprocessing.network_shape), jnp.float32)
    return _products(jax.make_jaxpr(traced)(blueprint.shapes, image).jaxpr) + (routing or 0)


def _products(jaxpr: core.Jaxpr) -> int:
    total = 0
    for equation in jaxpr.eqns:
        name, parameters = equation.primitive.name, equation.params
        shapes: list[Any] = [
            getattr(value.aval, "shape", ()) for value in (*equation.invars, *equation.outvars)
        ]
        if name == "dot_general":
            contracted = parameters["dimension_numbers"][0][0]
            total += math.prod(shapes[-1]) * math.prod(shapes[0][axis] for axis in contracted)
        elif name == "conv_general_dilated":
            out_channels = shapes[1][parameters["dimension_numbers"].rhs_spec[0]]
            total += math.prod(shapes[-1]) * math.prod(shapes[1]) // out_channels
        else:
            inner = [_products(part) for part in core.jaxprs_in_params(parameters)]
            total += max(inner) if name == "cond" else parameters.get("length", 1) * sum(inner)
    return total
