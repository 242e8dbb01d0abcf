"""Every routing and convolution on this device against float64: `python -m benchmarks.precision`.

The reference runs on the CPU, through XLA's own convolution. An NVIDIA GPU multiplies float32 in
TF32 by default, which keeps three digits. So the check is made at the highest precision, and the
default's error is shown beside it.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from benchmarks.timing import hardware, print_header, print_row
from capsjax import conv
from capsjax.layers import ConvCapsules
from capsjax.layers.methods import METHODS

TOLERANCE = 1e-3

# Kernel size, stride, padding, image side and channels.
_CONVOLUTIONS = {"9x9, stride 2": (9, 2, 0, 24, 32), "3x3": (3, 1, 1, 16, 32)}


class Row(NamedTuple):
    """The largest error of an output or gradient, as a share of its largest entry."""

    name: str
    error: float
    default_error: float


def _outputs_and_gradients(function: Callable[..., Any], arguments: Any) -> list[np.ndarray]:
    def total(*arguments: Any) -> tuple[jax.Array, Any]:
        outputs = function(*arguments)
        return sum(jnp.sin(x).sum() for x in jax.tree.leaves(outputs)), outputs

    gradients, outputs = jax.jit(jax.grad(total, (0, 1), has_aux=True))(*arguments)
    # One vector an argument: a gradient that cancels to zero has no scale of its own.
    parts = [*jax.tree.leaves(outputs), *gradients]
    return [np.concatenate([np.ravel(x) for x in jax.tree.leaves(part)]) for part in parts]


def _row(name: str, function: Any, reference: Any, arguments: Any) -> Row:
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        wide = jax.tree.map(lambda x: np.asarray(x, np.float64), arguments)
        expected = _outputs_and_gradients(reference, wide)

    def error(precision: str | None) -> float:
        with jax.default_matmul_precision(precision):
            found = _outputs_and_gradients(function, arguments)
        pairs = zip(found, expected, strict=True)
        return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]))

    highest = error("highest")
    return Row(name, highest, highest if jax.default_backend() == "cpu" else error(None))


def rows() -> Iterator[Row]:
    random = np.random.default_rng(0)
    for name in METHODS:
        layer = ConvCapsules(name, 4, 16, 5, 16, window=3, padding=1, rngs=nnx.Rngs(0))
        layer.eval()
        graph, weights, rest = nnx.split(layer, nnx.Param, ...)
        # Weights that start at zero would hide part of the method.
        weights = jax.tree.map(lambda x: x + 0.05 * random.standard_normal(x.shape, "f"), weights)
        inputs = (
            0.3 * random.standard_normal((4, 4, 4, 4, 16), "f"),
            random.random((4, 4, 4, 4), "f"),
        )

        def route(weights: Any, inputs: Any, graph: Any = graph, rest: Any = rest) -> Any:
            return nnx.merge(graph, weights, rest, copy=True)(*inputs)[:2]

        yield _row(f"{name} routing", route, route, (weights, inputs))
    for name, (size, stride, padding, side, channels) in _CONVOLUTIONS.items():
        images = random.standard_normal((8, side, side, channels), "f")
        kernel = random.standard_normal((size, size, channels, channels), "f") / (size * channels)
        convolve = partial(conv.conv2d, stride=stride, padding=padding)
        for method in conv.METHODS if stride > 1 else ("auto", "winograd"):
            both = partial(convolve, method=method), partial(convolve, method="lax")
            yield _row(f"{name} convolution, {method}", *both, (images, kernel))


def main() -> None:
    print(f"{hardware()}\n")
    print_header(["float32 against float64", "highest precision", "default"])
    wrong = []
    for row in rows():
        print_row([row.name, f"{row.error:.1e}", f"{row.default_error:.1e}"])
        if not row.error < TOLERANCE:
            wrong.append(row.name)
    if wrong:
        raise SystemExit(f"Beyond {TOLERANCE:g}: {'; '.join(wrong)}.")


if __name__ == "__main__":
    main()
