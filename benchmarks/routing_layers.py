"""One convolutional capsule layer, forward and backward, beside the same in plain PyTorch.

python -m benchmarks.routing_layers [METHOD ...]
"""

import argparse
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx

from benchmarks import timing, torch_routing
from capsjax.layers import ClassCapsules, ConvCapsules
from capsjax.layers.methods import METHODS
from capsjax.training.heap import reuse_memory

BATCH, SIDE, TYPES, DIM = 64, 4, 16, 16


class Row(NamedTuple):
    """The median seconds of one layer's forward and backward pass."""

    method: str
    window: int
    capsjax: float
    pytorch: float

    @property
    def ratio(self) -> float:
        return self.pytorch / self.capsjax


def rows(methods: Sequence[str] = tuple(torch_routing.LAYERS), *, repeats: int = 5) -> list[Row]:
    """Times each method, after checking that both sides compute the same values and gradients."""
    found = []
    for method in methods:
        steps = both_steps(method)
        for ours, theirs in zip(*(jax.tree.leaves(step()) for step in steps.values()), strict=True):
            theirs = theirs.detach().cpu().numpy()
            if np.linalg.norm(ours - theirs) > 2e-3 * np.linalg.norm(theirs) + 1e-2:
                raise AssertionError(f"The two {method} layers do not compute the same function.")
        # A turn lasts a while, so that the other side's idle threads have stopped spinning.
        calls = math.ceil(0.3 / timing.seconds(steps["capsjax"]))
        turns = {side: partial(_repeat, step, calls) for side, step in steps.items()}
        medians = timing.medians(turns, repeats=repeats, warmups=0)
        seconds = {side: median / calls for side, median in medians.items()}
        found.append(Row(method, METHODS[method].window, **seconds))
    return found


def _repeat(step: Callable[[], Any], calls: int) -> None:
    for _ in range(calls):
        jax.block_until_ready(step())


def both_steps(method: str) -> dict[str, Callable[[], Any]]:
    """Each side's outputs, and their gradients for the weights, poses and activations."""
    window = METHODS[method].window
    layer = ConvCapsules(
        method, TYPES, DIM, TYPES, DIM, window=window, padding=window // 2, rngs=nnx.Rngs(0)
    )
    graph, parameters, statistics = nnx.split(layer, nnx.Param, ...)
    random = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32)

    # Some weights start at zero, where the two sides would agree too easily.
    parameters = jax.tree.map(lambda x: x + 0.02 * normal(*x.shape), parameters)
    shape = (BATCH, SIDE, SIDE, TYPES)
    scale = 1 if METHODS[method].primary == "activated" else DIM**-0.5
    inputs = (scale * normal(*shape, DIM), random.random(shape, np.float32))
    cotangents = (normal(*shape, DIM), normal(*shape))

    def named(state: Any) -> dict[str, Any]:
        return {path[-1]: weight[...] for path, weight in nnx.to_flat_state(state)}

    @jax.jit
    def ours(parameters: Any, inputs: Any, cotangents: Any) -> Any:
        def forward(parameters: Any, inputs: Any) -> Any:
            return tuple(nnx.merge(graph, parameters, statistics, copy=True)(*inputs)[:2])

        out, backward = jax.vjp(forward, parameters, inputs)
        for_weights, for_inputs = backward(cotangents)
        return out, named(for_weights), for_inputs

    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    weights, torch_inputs, torch_cotangents = jax.tree.map(
        lambda x: torch.tensor(np.array(x), device=device), (named(parameters), inputs, cotangents)
    )
    leaves, tree = jax.tree.flatten((weights, torch_inputs))
    for leaf in leaves:
        leaf.requires_grad_()

    def theirs() -> Any:
        out = torch_routing.conv_capsules(method, *torch_inputs, weights, window)
        gradients = torch.autograd.grad(out, leaves, torch_cotangents, materialize_grads=True)
        return out, *jax.tree.unflatten(tree, gradients)

    arguments = jax.device_put((parameters, inputs, cotangents))
    return {"capsjax": lambda: ours(*arguments), "pytorch": theirs}


def temporary_bytes(method: str, *, batch: int = 64, side: int = 8, types: int = 32) -> int:
    """The temporaries in the compiled gradient of a hidden 3x3 layer and a class layer."""

    def build() -> list[nnx.Module]:
        rngs = nnx.Rngs(0)
        hidden = ConvCapsules(method, types, DIM, types, DIM, window=3, padding=1, rngs=rngs)
        return [hidden, ClassCapsules(method, (side, side, types), DIM, 10, DIM, rngs=rngs)]

    graph, parameters, statistics = nnx.split(nnx.eval_shape(build), nnx.Param, ...)

    def loss(parameters: Any, inputs: Any, statistics: Any) -> jax.Array:
        hidden, classes = nnx.merge(graph, parameters, statistics, copy=True)
        return jnp.sum(classes(*hidden(*inputs)[:2]).activations ** 2)

    poses = jax.ShapeDtypeStruct((batch, side, side, types, DIM), jnp.float32)
    inputs = (poses, jax.ShapeDtypeStruct(poses.shape[:-1], jnp.float32))
    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(parameters, inputs, statistics).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "methods", nargs="*", metavar="METHOD", help=", ".join(torch_routing.LAYERS)
    )
    parser.add_argument("--memory", action="store_true", help="print temporaries instead of times")
    parser.add_argument("--repeats", type=int, default=5, help="turns of each side")
    parser.add_argument(
        "--reuse-memory", action="store_true", help="give both sides a training run's allocator"
    )
    arguments = parser.parse_args()
    known = METHODS if arguments.memory else torch_routing.LAYERS
    if unknown := set(arguments.methods) - set(known):
        parser.error(f"unknown method {unknown.pop()!r}: choose from {', '.join(known)}")
    methods = arguments.methods or list(known)
    if arguments.reuse_memory:
        reuse_memory()
    print(timing.hardware())
    if arguments.memory:
        print("Batch 64, 8x8 map, 32 types of dimension 16: a 3x3 layer and a class layer.\n")
        sizes = [(method, f"{temporary_bytes(method) / 1e6:,.0f}") for method in methods]
        print(timing.markdown_table(("method", "scratch memory (MB)"), sizes))
        return
    print(f"Batch {BATCH}, {SIDE}x{SIDE} map, {TYPES} types of dimension {DIM}, float32.\n")
    cells = [
        (
            row.method,
            f"{row.window}x{row.window}",
            f"{1e3 * row.capsjax:.1f}",
            f"{1e3 * row.pytorch:.1f}",
            f"{row.ratio:.1f}",
        )
        for row in rows(methods, repeats=arguments.repeats)
    ]
    print(
        timing.markdown_table(("method", "window", "capsjax (ms)", "PyTorch (ms)", "ratio"), cells)
    )


if __name__ == "__main__":
    main()
