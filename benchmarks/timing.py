"""What every benchmark needs: fair timings, the machine's description and a table."""

import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from tabulate import tabulate

Name = TypeVar("Name")


def seconds(function: Callable[[], object]) -> float:
    """The time of one call, including the work that it left running on a device."""
    start = time.perf_counter()
    jax.block_until_ready(function())
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def medians(
    functions: Mapping[Name, Callable[[], object]],
    *,
    repeats: int = 5,
    warmups: int = 1,
    turn: float = 0.0,
) -> dict[Name, float]:
    """The median seconds of each function, after `warmups` turns that do not count.

    The functions take turns, so a machine that slows down slows them all. A turn repeats its call
    for `turn` seconds, so that a short one does not always start on another's caches and threads.
    A JAX function must return its result, so that the clock can wait for it.
    """
    times: dict[Name, list[float]] = {name: [] for name in functions}
    for index in range(warmups + repeats):
        for name, function in functions.items():
            calls = [seconds(function)]
            while sum(calls) < turn:
                calls.append(seconds(function))
            times[name] += calls if index >= warmups else []
    return {name: statistics.median(each) for name, each in times.items()}


def matmul_rate(dtype: DTypeLike = jnp.float32) -> float:
    """The FLOP/s (two per multiply-add) of a large matrix product in JAX, at best of ten."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (side, side), dtype)
    product = jax.jit(lambda a, b: jnp.matmul(a, b, preferred_element_type=jnp.float32))
    return 2 * side**3 / min(seconds(lambda: product(matrix, matrix)) for _ in range(10))


def hardware() -> str:
    """One line that names the device and the libraries."""
    device = jax.devices()[0]
    if device.platform == "cpu":
        usable = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
        name = f"CPU: {_processor()}, {usable} cores"
    else:
        name = f"{device.platform.upper()}: {device.device_kind}"
    libraries = [sys.modules[each] for each in ("jax", "torch") if each in sys.modules]
    return "; ".join([name, *(f"{each.__name__} {each.__version__}" for each in libraries)])


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {key.strip(): text.strip() for key, _, text in (x.partition(":") for x in lines)}
    name = fields.get("model name") or platform.processor() or platform.machine()
    if "cpu family" in fields and "model" in fields:  # a cloud gives many generations one name
        return f"{name} (family {fields['cpu family']}, model {fields['model']})"
    return name


def in_milliseconds(seconds: float) -> str:
    """To three figures or more, since a GPU's times are far shorter than a CPU's."""
    return f"{seconds * 1e3:{',.0f' if seconds >= 0.1 else '.3g'}} ms"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table with aligned columns. `None` leaves a cell empty."""
    return tabulate(list(rows), header, "github", disable_numparse=True)


def print_header(header: Sequence[str]) -> None:
    """Starts a Markdown table whose rows are printed as they become known."""
    print_row(header)
    print_row(["---"] * len(header))


def print_row(cells: Sequence[object]) -> None:
    """`None` leaves a cell empty."""
    print(f"| {' | '.join('' if cell is None else str(cell) for cell in cells)} |", flush=True)
