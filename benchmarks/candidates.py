"""Each candidate path's step beside PyTorch's best: `python -m benchmarks.candidates [ROW...]`.

A line is printed as soon as its case is timed. Dynamic routing takes the convolution that was
fastest for modified routing, if that came before it.
"""

import argparse
import os
from collections.abc import Iterator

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


def lines(names: list[str], changes: Changes, use_compile: bool) -> Iterator[str]:
    fastest: dict[str, Changes] = {}
    for name in names:
        dtypes, key, values = ROWS[name]
        for dtype in dtypes:
            settled = fastest.get(dtype, ()) if key == _PATH else ()
            case = _case(name, dtype, changes + settled)
            ours = {value: Trainer(case.changed((key, value))) for value in values}
            forms = torch_step.best_forms(ours["auto"], use_compile)
            times = step.timed(name, [*ours.values(), *forms], dtype)
            best = min(times[form] for form in forms)
            if name == "gtsrb_modified":
                fastest[dtype] = ((key, min(values, key=lambda x: times[ours[x]])),)
            for value, trainer in ours.items():
                keys = " ".join(f"{key}={value}" for key, value in (*settled, (key, value)))
                figures = (in_milliseconds(x) for x in (times[trainer], best))
                cells = [name, dtype, keys, *figures, f"{best / times[trainer]:.2f}x"]
                yield f"| {' | '.join(cells)} |"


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
        for name in names:
            ours = Trainer(_case(name, options.warm, changes))
            for form in torch_step.best_forms(ours, not options.small):
                form()
        return
    header = ["step", "type", "keys", "capsjax", "PyTorch's best", "ratio"]
    print(f"{hardware()}\n\n| {' | '.join(header)} |\n|{' --- |' * len(header)}")
    for line in lines(names, changes, not options.small):
        print(line, flush=True)


if __name__ == "__main__":
    main()
