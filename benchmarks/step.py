"""capsjax's whole training step beside PyTorch's: `python -m benchmarks.step [ROW...]`.

Both sides start from the same weights and take the same batch of random pictures, without
augmentation. A baseline whose losses differ from capsjax's stops the benchmark.
"""

import argparse
import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from benchmarks.timing import hardware, in_milliseconds, markdown_table, matmul_rate, medians
from benchmarks.torch_networks import TorchNetwork, torch_device, training_step
from capsjax.config import load_config, validate
from capsjax.config.schema import AugmentConfig
from capsjax.data import Preprocessing
from capsjax.data.images.formats import PictureFormat
from capsjax.errors import CapsjaxError, unknown
from capsjax.models import Network
from capsjax.models.blueprint import Blueprint
from capsjax.runs.record import Record
from capsjax.training.compiled import CompiledLearner
from capsjax.training.devices import Devices
from capsjax.training.heap import reuse_memory
from capsjax.training.step import Batch, Learner

Step = Callable[[], Any]

# A step that follows the other side's turn is slower than those of a run.
_CPU_TURN_SECONDS, _GPU_TURN_SECONDS = 2.0, 0.2


class Case(NamedTuple):
    """A shipped config with some keys changed, and what it is compared with."""

    config: str
    shape: tuple[int, int, int]
    classes: int
    against: tuple[str, ...]  # "plain", "best", or a key of `_OWN_BASELINES`
    changes: tuple[tuple[str, Any], ...] = ()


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
    against = ("plain", "best") if side == 32 else ("plain",)  # torch.compile takes minutes
    return Case("cifar10_protocaps", (side, side, 3), 10, against, changes)


_GTSRB = ("gtsrb_modified", (32, 32, 3), 43)
_BFLOAT16 = ("train.dtype", "bfloat16")
_OWN_BASELINES = {"r = 1": ("model.iterations", 1), "float32": ("train.dtype", "float32")}
CASES = {
    "gtsrb_modified": Case(*_GTSRB, ("plain", "best")),
    "gtsrb_dynamic": Case("gtsrb_dynamic", (32, 32, 3), 43, ("plain",)),
    "mnist_modified": Case("mnist_modified", (28, 28, 1), 10, ("best",)),
    "smallnorb_modified": Case("smallnorb_modified", (48, 48, 1), 5, ("best",)),
    **{
        f"protocaps_{backbone}_{side}": _protocaps(backbone, side)
        for backbone in ("convnet", "resnet20")
        for side in (32, 64)
    },
    "gtsrb_modified_r10": Case(*_GTSRB, ("r = 1",), (("model.iterations", 10),)),
    "gtsrb_modified_bfloat16": Case(*_GTSRB, ("float32",), (_BFLOAT16,)),
    "protocaps_convnet_32_bfloat16": Case(
        "cifar10_protocaps", (32, 32, 3), 10, ("float32",), (_BFLOAT16,)
    ),
}


class Trainer:
    """capsjax's compiled step, as a training run makes it, with a state and a batch."""

    def __init__(self, case: Case, *changes: tuple[str, Any]) -> None:
        loaded = load_config(case.config)
        loaded.update_from_flattened_dict(dict((*case.changes, *changes)))
        config = validate(loaded)
        data = dataclasses.replace(config.data, augment=AugmentConfig())
        self.config = config = dataclasses.replace(config, data=data)
        moments = ((0.5,) * case.shape[2], (0.25,) * case.shape[2])
        picture_format = PictureFormat(*case.shape)
        self.preprocessing = Preprocessing(picture_format, None, data.normalize, *moments)
        build = partial(Network, config.model, case.shape, case.classes, dtype=config.train.dtype)
        blueprint, devices = Blueprint(lambda rngs: build(rngs=rngs)), Devices()
        spec = Record(config, ("",) * case.classes, self.preprocessing, "").spec
        learner = Learner(config, self.preprocessing, blueprint, 1000)
        self.compiled = CompiledLearner(learner, devices, spec)
        self.state = self.compiled.init(np.uint32(0))
        rng, size = np.random.default_rng(0), config.train.batch_size
        images = rng.integers(0, 256, (size, *case.shape), np.uint8)
        labels = rng.integers(0, case.classes, size, np.int32)
        self.batch = jax.device_put(Batch(images, labels), devices.split)

    def __call__(self) -> jax.Array:
        self.state, metrics = self.compiled.step(self.state, self.batch)
        return jax.block_until_ready((self.state, metrics["loss"]))[1]

    def in_torch(self, *, votes: bool, compiled: bool) -> Step:
        """The same step, from the present weights."""
        network = TorchNetwork(self.config, self.preprocessing, self.state.weights, votes=votes)
        images, labels = (torch.tensor(np.asarray(x), device=torch_device()) for x in self.batch)
        return partial(
            training_step(network, self.config, compiled=compiled), images, labels.long()
        )

    def flops(self) -> float | None:
        """XLA counts a loop's body once, so a routing that works in loops gets no count."""
        if self.config.model.routing == "dynamic":
            return None
        return (self.compiled.traced_step().lower().cost_analysis() or {}).get("flops")


def compare(name: str, case: Case, repeats: int = 3, use_compile: bool = True) -> Iterator[Row]:
    """A row for each of the case's baselines. "best" is the faster of eager and compiled."""
    ours = Trainer(case)
    in_torch = cache(ours.in_torch)

    def forms(against: str) -> list[Step]:
        if against in _OWN_BASELINES:
            return [Trainer(case, _OWN_BASELINES[against])]
        if against == "plain":
            return [in_torch(votes=ours.config.model.routing != "prototype", compiled=False)]
        return [in_torch(votes=False, compiled=each) for each in sorted({False, use_compile})]

    baselines = {against: forms(against) for against in case.against}
    losses = {step: [] for step in chain([ours], *baselines.values())}
    times = medians(
        {step: lambda step=step: losses[step].append(float(step())) for step in losses},
        repeats=repeats,
        turn=_CPU_TURN_SECONDS if jax.default_backend() == "cpu" else _GPU_TURN_SECONDS,
    )
    memory: Any = ours.compiled.step.memory_analysis()
    costs = (ours.flops(), memory.temp_size_in_bytes)
    for against, steps in baselines.items():
        if against not in _OWN_BASELINES:
            for step in steps:
                _check_agreement(name, losses[ours], losses[step])
        yield Row(name, against, times[ours], min(times[step] for step in steps), *costs)


def _check_agreement(name: str, ours: list[float], theirs: list[float]) -> None:
    """The first loss checks the network, and the second its gradients and the update."""
    rounding = 1e-4 if jax.default_backend() == "cpu" else 1e-2  # a GPU multiplies in TF32
    for step, tolerance in enumerate((rounding, 10 * rounding)):
        if not math.isclose(ours[step], theirs[step], rel_tol=tolerance):
            raise RuntimeError(f"{name}: PyTorch's losses are {theirs}, and capsjax's {ours}.")


def rows(names: Iterable[str] = CASES, repeats: int = 3, use_compile: bool = True) -> list[Row]:
    """Measures each case in a new process, so that none depends on the cases before it."""
    names = list(names)
    for name in names:
        if name not in CASES:
            raise unknown("row", name, CASES)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
    measure = partial(_in_new_process, repeats=repeats, use_compile=use_compile)
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        return list(chain.from_iterable(pool.map(measure, names)))


def _in_new_process(name: str, repeats: int, use_compile: bool) -> list[Row]:
    torch.backends.cudnn.benchmark = True
    reuse_memory()  # for the whole process, so PyTorch gains from it too
    if jax.default_backend() == "gpu":
        torch.set_float32_matmul_precision("high")  # as JAX's default is
    return list(compare(name, CASES[name], repeats, use_compile))


def table(measured: Iterable[Row], rate: float) -> str:
    """The rows in Markdown. `rate` is the machine's, from `matmul_rate`."""
    words = {"plain": "plain PyTorch", "best": "PyTorch's best form"}
    header = ["step", "capsjax", "against", "its time", "ratio", "share of rate", "temporaries"]
    cells = [
        [
            row.name,
            in_milliseconds(row.seconds),
            words.get(row.against, f"capsjax, {row.against}"),
            in_milliseconds(row.baseline_seconds),
            f"{row.ratio:.2f}x",
            row.flops and f"{row.flops / row.seconds / rate:.0%}",
            f"{row.temporary_bytes / 1e6:,.0f} MB",
        ]
        for row in measured
    ]
    return markdown_table(header, cells)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"default: {', '.join(CASES)}")
    parser.add_argument("--repeats", type=int, default=3, help="timed turns of each side")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    options = parser.parse_args(arguments)
    if options.repeats < 1:
        parser.error("--repeats must be at least 1.")
    try:
        measured = rows(options.rows or CASES, options.repeats, not options.no_compile)
    except CapsjaxError as error:
        parser.error(str(error))
    rate = matmul_rate()
    eager = "; without torch.compile" if options.no_compile else ""
    print(f"{hardware()}; matrix products at {rate / 1e9:,.0f} GFLOP/s{eager}\n")
    print(table(measured, rate))


if __name__ == "__main__":
    main()
