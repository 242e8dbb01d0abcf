"""capsjax's whole training step beside PyTorch's: `python -m benchmarks.step [ROW...]`.

Both sides start from the same weights and take the same batch of random images, without
augmentation. A baseline whose losses differ from capsjax's stops the benchmark.
"""

import argparse
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import jax

from benchmarks import torch_step
from benchmarks.timing import (
    hardware,
    in_milliseconds,
    matmul_rate,
    medians,
    print_header,
    print_row,
)
from benchmarks.trainer import Case, DeviceTrainer, Trainer
from capsjax.training.heap import reuse_memory

Step = Callable[[], Any]

# A step that follows the other side's turn is slower than those of a run.
_CPU_TURN_SECONDS, _GPU_TURN_SECONDS = 2.0, 0.2
_GPU_STEPS_IN_A_ROW = 20  # a run does not wait for each


class Row(NamedTuple):
    """One comparison. Times are medians, in seconds."""

    name: str
    against: str
    seconds: float
    baseline_seconds: float
    flops: float | None  # XLA's count of what capsjax's step computes
    temporary_bytes: int

    @property
    def ratio(self) -> float:
        return self.baseline_seconds / self.seconds


def _protocaps(backbone: str, side: int) -> Case:
    changes = (("model.backbone", backbone),)
    return Case("cifar10_protocaps", (side, side, 3), 10, ("plain", "best"), changes)


_GTSRB = ("gtsrb_modified", (32, 32, 3), 43)
_BFLOAT16 = ("train.dtype", "bfloat16")
_OWN_BASELINES = {"r = 1": ("model.iterations", 1), "float32": ("train.dtype", "float32")}
CASES = {
    "gtsrb_modified": Case(*_GTSRB, ("plain", "best")),
    "gtsrb_dynamic": Case("gtsrb_dynamic", (32, 32, 3), 43, ("plain", "best")),
    "mnist_modified": Case("mnist_modified", (28, 28, 1), 10, ("best",)),
    "smallnorb_modified": Case("smallnorb_modified", (48, 48, 1), 5, ("best",)),
    **{
        f"protocaps_{backbone}_{side}": _protocaps(backbone, side)
        for backbone in ("convnet", "resnet20")
        for side in (32, 64)
    },
    "gtsrb_modified_r10": Case(*_GTSRB, ("best", "r = 1"), (("model.iterations", 10),)),
    "gtsrb_modified_bfloat16": Case(*_GTSRB, ("best", "float32"), (_BFLOAT16,)),
    "gtsrb_dynamic_bfloat16": Case("gtsrb_dynamic", (32, 32, 3), 43, ("best",), (_BFLOAT16,)),
    "protocaps_convnet_32_bfloat16": Case(
        "cifar10_protocaps", (32, 32, 3), 10, ("best", "float32"), (_BFLOAT16,)
    ),
}


def compare(name: str, case: Case, repeats: int = 3, use_compile: bool = True) -> Iterator[Row]:
    """A row for each of the case's baselines. "best" is the fastest of PyTorch's forms."""
    trainer = Trainer if jax.default_backend() == "cpu" else DeviceTrainer
    ours = trainer(case)

    def forms(against: str) -> list[Step]:
        if against in _OWN_BASELINES:
            return [trainer(case.changed(_OWN_BASELINES[against]))]
        if against == "plain":
            return [torch_step.plain(ours)]
        return [build() for build in torch_step.best_forms(ours, use_compile).values()]

    baselines = {against: forms(against) for against in case.against}
    steps = [ours, *chain.from_iterable(baselines.values())]
    losses = {step: first_losses(step) for step in steps}
    for step in steps:
        if not isinstance(step, Trainer):
            check_agreement(name, losses[ours], losses[step], ours.config.train.dtype)
    times = timed(steps, repeats)
    memory: Any = ours.program.memory_analysis()
    costs = (ours.flops(), memory.temp_size_in_bytes)
    for against, steps in baselines.items():
        yield Row(name, against, times[ours], min(times[step] for step in steps), *costs)


def first_losses(step: Step) -> list[float]:
    return [float(step()) for _ in range(2)]


def timed(steps: Sequence[Step], repeats: int = 3) -> dict[Step, float]:
    """The median seconds of steps that have been warmed up."""
    on_cpu = jax.default_backend() == "cpu"
    count, turn = (1, _CPU_TURN_SECONDS) if on_cpu else (_GPU_STEPS_IN_A_ROW, _GPU_TURN_SECONDS)

    def stretch(step: Step) -> object:
        if isinstance(step, DeviceTrainer):
            return step.stretch(count)
        return [step() for _ in range(count)]

    stretches = {step: partial(stretch, step) for step in steps}
    times = medians(stretches, repeats=repeats, warmups=0, turn=turn)
    return {step: seconds / count for step, seconds in times.items()}


def check_agreement(name: str, ours: list[float], theirs: list[float], dtype: str) -> None:
    """The first loss checks the network, and the second its gradients and the update."""
    is_exact = jax.default_backend() == "cpu" and dtype == "float32"  # a GPU multiplies in TF32
    rounding = 1e-4 if is_exact else 1e-2
    for step, tolerance in enumerate((rounding, 10 * rounding)):
        if not math.isclose(ours[step], theirs[step], rel_tol=tolerance):
            raise RuntimeError(f"{name}: one form's losses are {theirs}, and capsjax's {ours}.")


def rows(cases: Mapping[str, Case], repeats: int = 3, use_compile: bool = True) -> Iterator[Row]:
    """Measures each case in a new process, so that none depends on the cases before it."""
    measure = partial(_in_new_process, repeats=repeats, use_compile=use_compile)
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        yield from chain.from_iterable(pool.map(measure, cases, cases.values()))


def _in_new_process(name: str, case: Case, repeats: int, use_compile: bool) -> list[Row]:
    reuse_memory()  # for the whole process, so PyTorch gains from it too
    torch_step.match_jax()
    return list(compare(name, case, repeats, use_compile))


def print_table(measured: Iterable[Row], rate: float) -> None:
    """Each row as it comes. `rate` is the machine's, from `matmul_rate`."""
    words = {"plain": "plain PyTorch", "best": "PyTorch's best form"}
    header = ["step", "capsjax", "against", "its time", "ratio", "share of rate", "scratch memory"]
    print_header(header)
    for row in measured:
        cells = [
            row.name,
            in_milliseconds(row.seconds),
            words.get(row.against, f"capsjax, {row.against}"),
            in_milliseconds(row.baseline_seconds),
            f"{row.ratio:.2f}x",
            row.flops and f"{row.flops / row.seconds / rate:.0%}",
            f"{row.temporary_bytes / 1e6:,.0f} MB",
        ]
        print_row(cells)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"default: {', '.join(CASES)}")
    parser.add_argument("--repeats", type=int, default=3, help="timed turns of each side")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args(arguments)
    if options.repeats < 1:
        parser.error("--repeats must be at least 1.")
    if unknown := set(options.rows) - set(CASES):
        parser.error(f"unknown row {unknown.pop()!r}: choose from {', '.join(CASES)}")
    changes = [each.partition("=")[::2] for each in options.set]
    cases = {name: CASES[name].changed(*changes) for name in options.rows or CASES}
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
    rate = matmul_rate()
    eager = "; without torch.compile" if options.no_compile else ""
    print(f"{hardware()}; matrix products at {rate / 1e9:,.0f} GFLOP/s{eager}\n")
    print_table(rows(cases, options.repeats, not options.no_compile), rate)


if __name__ == "__main__":
    main()
