"""How time and memory grow with a network's size: `python -m benchmarks.scaling [PART...]`.

growth: one routing layer, forward and backward, with ten times the inputs or the classes.
rounds: the temporaries of the GTSRB step with dynamic routing, at 3 and 10 iterations.
large: a training step at the size at which ProtoCaps ran out of 80 GB.

Memory is what XLA reserves for the compiled program, so it is known without a run.
"""

import argparse
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks.step import CASES
from benchmarks.timing import hardware, markdown_table, medians
from benchmarks.trainer import Case, Trainer
from capsjax.console import in_units
from capsjax.errors import unknown
from capsjax.layers.methods import find_method
from capsjax.training.heap import reuse_memory
from capsjax.training.memory import step_memory

# The class layer of Hollósi et al.'s GTSRB network, with a smaller batch.
_INPUTS, _IN_DIM, _CLASSES, _OUT_DIM, _BATCH = 2048, 8, 43, 16, 32
_LARGE = {"model.backbone": "convnet", "model.capsules": 32, "model.depth": 2}


class Row(NamedTuple):
    """One compiled program. `seconds` is a median, or `None` if the program was not run."""

    routing: str
    size: str
    seconds: float | None
    temporary_bytes: int
    total_bytes: int  # with the arguments and the results


def _row(routing: str, size: str, program: jax.stages.Compiled, seconds: float | None) -> Row:
    memory: Any = program.memory_analysis()
    return Row(routing, size, seconds, memory.temp_size_in_bytes, step_memory(program))


def _median(function: Callable[[], object], repeats: int) -> float | None:
    return medians({"it": function}, repeats=repeats)["it"] if repeats else None


def _layer_row(routing: str, inputs: int, classes: int, repeats: int) -> Row:
    method = find_method(routing)
    options = {**method.class_options, **method.class_fixed}
    layer = method.layer(inputs, _IN_DIM, classes, _OUT_DIM, rngs=nnx.Rngs(0), **options)
    poses = jax.random.normal(jax.random.key(0), (_BATCH, inputs, _IN_DIM)) / _IN_DIM**0.5

    def loss(layer: Any, poses: jax.Array) -> jax.Array:
        out = layer(poses)
        return jnp.sum(out.poses**2) + jnp.sum(out.activations**2)

    program = jax.jit(jax.grad(loss, (0, 1))).lower(layer, poses).compile()
    seconds = _median(partial(program, layer, poses), repeats)
    return _row(routing, f"{inputs:,} inputs, {classes} classes", program, seconds)


def growth_rows(
    repeats: int = 3, routings: Iterable[str] = ("modified", "dynamic", "prototype")
) -> list[Row]:
    """Each routing at the usual size, with ten times the inputs, and ten times the classes."""
    sizes = ((_INPUTS, _CLASSES), (10 * _INPUTS, _CLASSES), (_INPUTS, 10 * _CLASSES))
    return [_layer_row(routing, *size, repeats) for routing in routings for size in sizes]


def _step_row(case: Case, changes: dict[str, Any], size: str, repeats: int) -> Row:
    trainer = Trainer(case.changed(*changes.items()))
    routing = trainer.config.model.routing
    return _row(routing, size, trainer.compiled.step, _median(trainer, repeats))


def rounds_rows(repeats: int = 3) -> list[Row]:
    """The whole step of `gtsrb_dynamic` at 3 and 10 iterations."""
    return [
        _step_row(CASES["gtsrb_dynamic"], {"model.iterations": r}, f"GTSRB, r = {r}", repeats)
        for r in (3, 10)
    ]


def large_rows(repeats: int = 1, routings: Iterable[str] = ("dynamic", "em", "vb")) -> list[Row]:
    """A whole step on 64x64 images: a ConvNet, 32 capsule types, one hidden layer, batch 64."""
    case = Case("imagewoof_protocaps", (64, 64, 3), 10, ())
    size = "64x64, 32 types, depth 2"
    return [_step_row(case, {**_LARGE, "model.routing": each}, size, repeats) for each in routings]


PARTS: dict[str, Callable[..., list[Row]]] = {
    "growth": growth_rows,
    "rounds": rounds_rows,
    "large": large_rows,
}


def table(rows: Iterable[Row]) -> str:
    """The rows in Markdown."""
    cells = [
        [
            row.routing,
            row.size,
            row.seconds and f"{row.seconds * 1e3:,.0f} ms",
            in_units(row.temporary_bytes),
            in_units(row.total_bytes),
        ]
        for row in rows
    ]
    return markdown_table(["routing", "size", "time", "scratch memory", "all memory"], cells)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.scaling",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {', '.join(PARTS)}")
    parser.add_argument("--repeats", type=int, help="timed runs after a first; 0 only compiles")
    options = parser.parse_args(arguments)
    for part in options.parts:
        if part not in PARTS:
            parser.error(str(unknown("part", part, PARTS)))
    if options.repeats is not None and options.repeats < 0:
        parser.error("--repeats must be at least 0.")
    given = {} if options.repeats is None else {"repeats": options.repeats}
    reuse_memory()
    print(hardware())
    for part in options.parts or PARTS:
        print(f"\n{table(PARTS[part](**given))}", flush=True)


if __name__ == "__main__":
    main()
