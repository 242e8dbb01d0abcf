"""The manual's own dynamic routing beside capsjax's: `python -m benchmarks.own_routing`.

GTSRB's class layer at batch 128, forward and backward.
"""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.timing import hardware, in_milliseconds, markdown_table, medians
from capsjax import routing
from capsjax.training import reuse_memory

MANUAL = Path(__file__).parents[1] / "docs/routing.md"
SHAPES = ((128, 2048, 8), (2048, 8, 43, 16))


def manuals_code() -> str:
    """The `mine.py` that the manual has its reader save."""
    blocks = re.findall("```python\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)
    return "\n".join(block for block in blocks if "my_dynamic_routing" in block)


def manuals_routing() -> Callable[..., routing.RoutingOutput]:
    namespace: dict[str, Any] = {}
    exec(manuals_code(), namespace)
    return namespace["my_dynamic_routing"]


def compiled_gradient(route: Callable[..., routing.RoutingOutput]) -> jax.stages.Compiled:
    gradient = jax.grad(lambda *arrays: jnp.sin(route(*arrays).poses).sum(), (0, 1))
    return (
        jax.jit(gradient).lower(*(jax.ShapeDtypeStruct(x, jnp.float32) for x in SHAPES)).compile()
    )


def forms() -> dict[str, jax.stages.Compiled]:
    return {
        "`dynamic_routing`": compiled_gradient(routing.dynamic_routing),
        "the manual's": compiled_gradient(manuals_routing()),
        '`path="plain"`': compiled_gradient(partial(routing.dynamic_routing, path="plain")),
    }


def timed(steps: dict[str, jax.stages.Compiled], repeats: int = 7) -> dict[str, float]:
    random = np.random.default_rng(0)
    arrays = [jnp.asarray(0.1 * random.standard_normal(shape, np.float32)) for shape in SHAPES]
    return medians({name: partial(step, *arrays) for name, step in steps.items()}, repeats=repeats)


def main() -> None:
    reuse_memory()
    times = timed(steps := forms())
    rows = [
        (
            name,
            in_milliseconds(times[name]),
            f"{times[name] / times['`dynamic_routing`']:.2f}",
            f"{step.memory_analysis().temp_size_in_bytes / 1e6:,.0f} MB",
        )
        for name, step in steps.items()
    ]
    print(f"{hardware()}\n\n{markdown_table(('routing', 'time', 'ratio', 'scratch memory'), rows)}")


if __name__ == "__main__":
    main()
