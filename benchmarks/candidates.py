"""Each candidate path's step beside PyTorch's best: `python -m benchmarks.candidates [ROW...]`.

A line is printed as soon as its case is timed. Dynamic routing takes the convolution that was
fastest for modified routing, if that came before it.
"""

import argparse
import math
import os
import traceback
from functools import partial

import torch._inductor.config

from benchmarks import step, torch_step
from benchmarks.timing import hardware, in_milliseconds
from benchmarks.trainer import Case, Changes, Trainer

_CONVOLUTION, _PATH = "model.convolution", "model.routing_options.path"
# Each row's types, and the key that chooses among its candidates, the default first.
ROWS = {
    "gtsrb_modified": (
        ("float32", "bfloat16"),
        _CONVOLUTION,
        ("auto", "folded", "banded", "spectral"),
    ),
    "gtsrb_dynamic": (("float32", "bfloat16"), _PATH, ("auto", "sums")),
    "protocaps_convnet_32": (("float32",), _CONVOLUTION, ("auto",)),
    "protocaps_resnet20_32": (("float32",), _CONVOLUTION, ("auto",)),
}
SMALL = (("model.width", 8), ("model.capsules", 2), ("train.batch_size", 2))


def measure(name: str, case: Case, use_compile: bool) -> tuple[dict[str, float], list[str]]:
    """The seconds of each candidate and each of PyTorch's forms, and those that failed."""
    _, key, (default, *others) = ROWS[name]
    ours = Trainer(case.changed((key, default)))
    builders = {value: partial(Trainer, case.changed((key, value))) for value in others}
    builders |= torch_step.best_forms(ours, use_compile)
    expected, steps, failed = step.first_losses(ours), {default: ours}, []
    for label, build in builders.items():
        try:
            built = build()
            step.check_agreement(label, expected, step.first_losses(built), ours.config.train.dtype)
            steps[label] = built
        except Exception:  # time on a GPU is scarce, so the others go on
            traceback.print_exc()
            failed.append(f"{name} {label}")
    times = step.timed(list(steps.values()))
    return {label: times[each] for label, each in steps.items()}, failed


def print_table(names: list[str], changes: Changes, use_compile: bool) -> list[str]:
    """Returns what failed."""
    header = ["step", "type", "form", "time", "against PyTorch's best"]
    print(f"{hardware()}\n\n| {' | '.join(header)} |\n|{' --- |' * len(header)}")
    convolutions: dict[str, str] = {}
    failures = []
    for name in names:
        dtypes, key, values = ROWS[name]
        for dtype in dtypes:
            settled = [(_CONVOLUTION, convolutions.get(dtype, "auto"))] if key == _PATH else []
            times, failed = measure(name, _case(name, dtype, (*changes, *settled)), use_compile)
            failures += failed
            ours = {value: times[value] for value in values if value in times}
            best = min((times[label] for label in times.keys() - ours.keys()), default=math.nan)
            if name == "gtsrb_modified":
                convolutions[dtype] = min(ours, key=ours.__getitem__)
            for label, seconds in times.items():
                keys = " ".join(f"{each}={value}" for each, value in (*settled, (key, label)))
                form, ratio = keys if label in ours else label, f"{best / seconds:.2f}x"
                print(
                    "",
                    name,
                    dtype,
                    form,
                    in_milliseconds(seconds),
                    ratio,
                    "",
                    sep=" | ",
                    flush=True,
                )
    return failures


def _case(name: str, dtype: str, changes: Changes) -> Case:
    return step.CASES[name].changed(("train.dtype", dtype), *changes)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.candidates", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"default: {', '.join(ROWS)}")
    parser.add_argument("--small", action="store_true", help="tiny networks, and no torch.compile")
    parser.add_argument("--warm", metavar="DTYPE", help="only fill torch.compile's cache")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"unknown row {unknown.pop()!r}: choose from {', '.join(ROWS)}")
    names, changes = options.rows or list(ROWS), SMALL if options.small else ()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
    torch_step.match_jax()
    if options.warm:
        # Kernels that are tuned while other processes use the card must not be kept.
        torch._inductor.config.autotune_local_cache = False
        for name in names:
            ours = Trainer(_case(name, options.warm, changes))
            for build in torch_step.best_forms(ours, not options.small).values():
                build()()
    elif failed := print_table(names, changes, not options.small):
        raise SystemExit(f"Failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
