"""Every published ratio, over fresh processes: `python -m benchmarks.ratios [GROUP...]`.

One process's ratio can be off by nearly two. So each group runs once in every round, in a new
process, and a row has the median and the range of its rounds.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from benchmarks import (
    convolution,
    datasets,
    own_routing,
    routing_layers,
    segmentation,
    step,
    torch_step,
)
from benchmarks.timing import hardware, in_milliseconds, markdown_table
from capsjax.training.heap import reuse_memory

Timings = Iterator[tuple[str, str, float, float]]
"""Each row's name and baseline, and the seconds of capsjax and of that baseline."""

_BASELINES = {"plain": "plain PyTorch", "best": "PyTorch's best"}
_STEPS = ("gtsrb_modified", *(x for x in step.CASES if x.startswith("proto") and x[-2:] != "16"))


def _step(name: str) -> Timings:
    torch_step.match_jax()
    for row in step.compare(name, step.CASES[name]):
        yield name, _BASELINES[row.against], row.seconds, row.baseline_seconds


def _datasets() -> Timings:
    for title in datasets.DATASETS:
        seconds = datasets.seconds_by_routing(title)
        ours = seconds.pop("modified")
        yield from ((title, f"{name} routing", ours, each) for name, each in seconds.items())


def _layers() -> Timings:
    for row in routing_layers.rows():
        yield f"{row.method} routing", _BASELINES["plain"], row.capsjax, row.pytorch


def _convolutions() -> Timings:
    for name, layer in convolution.LAYERS.items():
        times, _ = convolution.measure(layer)
        yield name, "PyTorch", times["capsjax"], times["PyTorch"]


def _segmenters() -> Timings:
    for row in segmentation.rows():
        yield row.name, _BASELINES["plain"], row.seconds, row.torch_seconds


def _own_routing() -> Timings:
    (name, ours), *others = own_routing.timed(own_routing.forms(), repeats=3).items()
    return ((name, other, ours, seconds) for other, seconds in others)


GROUPS: dict[str, Callable[[], Timings]] = {
    **{name: partial(_step, name) for name in _STEPS},
    "datasets": _datasets,
    "layers": _layers,
    "convolutions": _convolutions,
    "own_routing": _own_routing,
    "segmenters": _segmenters,
}


def _measured(group: str) -> list[tuple[str, str, float, float]]:
    reuse_memory()  # for the whole process, so PyTorch gains from it too
    return list(GROUPS[group]())


def summary(rounds: Sequence[tuple[float, float]]) -> list[str]:
    """capsjax's median time, and the median and the range of the ratios within each round."""
    ratios = [theirs / ours for ours, theirs in rounds]
    return [
        in_milliseconds(statistics.median(ours for ours, _ in rounds)),
        f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ratios", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"default: {', '.join(GROUPS)}")
    parser.add_argument("--rounds", type=int, default=5, help="processes for each group")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"unknown group {unknown.pop()!r}: choose from {', '.join(GROUPS)}")
    found: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for rows in pool.map(_measured, (options.groups or list(GROUPS)) * options.rounds):
            for name, against, ours, theirs in rows:
                found[name, against].append((ours, theirs))
                print(name, "against", against, *summary([(ours, theirs)]), file=sys.stderr)
    cells = [[*row, *summary(rounds)] for row, rounds in found.items()]
    print(f"{hardware()}\n\n{markdown_table(('row', 'against', 'capsjax', 'ratio'), cells)}")


if __name__ == "__main__":
    main()
