"""What a network costs: multiply-adds and memory."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from jax.extend import core

from capsjax.errors import CapsjaxError
from capsjax.models.heads import CapsuleHead
from capsjax.models.spec import BuildNetwork
from capsjax.runs.record import Record

_TO_SHRINK = (
    "Try a backbone that downsamples (model.backbone=convnet or resnet18), a routing without votes "
    "(model.routing=modified or prototype), a smaller data.image_size, model.capsules or "
    "train.batch_size, or train.accumulate to split the batch."
)


def multiply_adds(record: Record, network: BuildNetwork | None = None) -> int:
    """ProtoCaps' "FLOPs": of the equations as written, for one image, without any decoder.

    Convolutions and matrix products count, whichever path computes them. For a user's own routing
    or network, they are the products that its code makes.
    """
    model = dataclasses.replace(record.config.model, convolution="lax")
    plain = dataclasses.replace(record, config=dataclasses.replace(record.config, model=model))
    blueprint = plain.blueprint(network=network)
    head = blueprint.abstract.head if network is None else None
    routing = head.routing_multiply_adds() if isinstance(head, CapsuleHead) else None

    def traced(weights: Any, images: jax.Array) -> Any:
        network = blueprint.network(weights)
        if routing is not None and isinstance(network.head, CapsuleHead):
            return network.head.primary(network.backbone(images))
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
            parts = (getattr(value, "jaxpr", value) for value in jax.tree.leaves(parameters))
            inner = [_products(part) for part in parts if isinstance(part, core.Jaxpr)]
            total += max(inner) if name == "cond" else parameters.get("length", 1) * sum(inner)
    return total


def step_memory(step: jax.stages.Compiled) -> int:
    """The bytes that a compiled step holds on one device: state, batch and temporaries."""
    sizes: Any = step.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held + sizes.temp_size_in_bytes


def device_memory() -> int:
    """The bytes that one device has. CPU devices share the machine's, or the job's."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    return min([psutil.virtual_memory().total, *cgroup_limits()]) // jax.local_device_count()


def cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """The memory limits of this process's cgroup and those above it, such as a SLURM job's."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # cgroup v1 or v2
        for level in (Path(group), *Path(group).parents):
            with contextlib.suppress(OSError, ValueError):  # it is not visible here, or is "max"
                yield int(Path(f"{root}/sys/fs/cgroup/{controllers}/{level}/{name}").read_text())


def check_fits(needed: int) -> None:
    if needed > (available := device_memory()):
        raise CapsjaxError(
            f"A training step needs at least {in_units(needed)} of memory, and a device has "
            f"{in_units(available)}. {_TO_SHRINK}"
        )


@contextlib.contextmanager
def explaining_exhaustion() -> Iterator[None]:
    """`check_fits` cannot know what else will be using a device."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise CapsjaxError(f"The device has run out of memory. {_TO_SHRINK}") from error


def in_units(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
