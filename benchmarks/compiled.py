"""Whole steps, compiled for NVIDIA cards that need not be there: `python -m benchmarks.compiled`.

It needs Linux and the extra `compiled`, but no card and no driver. Nothing is run or timed, and
nothing is autotuned. A step that does not compile ends the program with XLA's error.
"""

import argparse
import importlib.util
from collections.abc import Sequence

import jax

from benchmarks.cards import CARDS, Cost, cost_on
from benchmarks.timing import print_header, print_row
from benchmarks.trainer import Case, Trainer

_GTSRB, _CIFAR10, _BFLOAT16 = ((32, 32, 3), 43), ((32, 32, 3), 10), ("train.dtype", "bfloat16")
STEPS = {
    "gtsrb_modified": Case("gtsrb_modified", *_GTSRB),
    "gtsrb_modified_bfloat16": Case("gtsrb_modified", *_GTSRB).changed(_BFLOAT16),
    "gtsrb_dynamic": Case("gtsrb_dynamic", *_GTSRB),
    "gtsrb_dynamic_bfloat16": Case("gtsrb_dynamic", *_GTSRB).changed(_BFLOAT16),
    "cifar10_protocaps": Case("cifar10_protocaps", *_CIFAR10),
    "fashion_mnist_em": Case("fashion_mnist_em", (28, 28, 1), 10),
    "cifar10_fast": Case("cifar10_fast", *_CIFAR10),
}


def has_compiler() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{each}_plugin") for each in (12, 13))


def step_cost(trainer: Trainer, card: str) -> Cost:
    """Of one update, which may write over the state as a run's does."""
    step = trainer.compiled.learner.step
    return cost_on(card, step, trainer.state, trainer.batch, donate_argnums=0)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compiled", description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"default: {', '.join(STEPS)}")
    parser.add_argument("--card", action="append", choices=CARDS, help="default: each of them")
    parser.add_argument("--top", type=int, default=0, help="list so many kernels, by their bytes")
    options = parser.parse_args(arguments)
    if unknown := set(options.steps) - set(STEPS):
        parser.error(f"unknown step {unknown.pop()!r}: choose from {', '.join(STEPS)}")
    if not has_compiler():
        parser.error('XLA\'s GPU compiler is missing: pip install -e ".[compiled]"')
    jax.config.update("jax_platforms", "cpu")  # or JAX would look for a card

    print(f"Compiled with jax {jax.__version__}, and not timed.\n")
    print_header(["step", "card", "GFLOP", "GB moved", "kernels", "scratch memory"])
    for name in options.steps or STEPS:
        trainer = Trainer(STEPS[name])
        for card in options.card or CARDS:
            cost = step_cost(trainer, card)
            print_row([name, card, *_figures(cost), f"{cost.scratch_bytes / 1e6:,.0f} MB"])
            for kernel in sorted(cost.kernels, key=lambda x: -x.launches * x.bytes)[: options.top]:
                print_row([kernel.description, card, *_figures(Cost([kernel], 0)), None])


def _figures(cost: Cost) -> list[str]:
    return [f"{cost.flops / 1e9:,.0f}", f"{cost.bytes / 1e9:.2f}", f"{cost.launches:,}"]


if __name__ == "__main__":
    main()
