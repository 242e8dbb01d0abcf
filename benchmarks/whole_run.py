"""A whole run beside the sum of its steps: `python -m benchmarks.whole_run CONFIG [KEY=VALUE...]`.

It trains on random images, as many as GTSRB has, from an empty compilation cache. Its time is all
of `capsjax.train` but the tracing and compiling: loading, steps, evaluations and checkpoints.
"""

import argparse
import logging
import os
import statistics
import tempfile
import time
from pathlib import Path

import jax.monitoring
import numpy as np

import capsjax
from benchmarks.timing import hardware, markdown_table, seconds
from benchmarks.trainer import Case, Trainer
from capsjax.training.heap import reuse_memory_on_cpu

SIZES, CLASSES = {"train": 26_640, "test": 12_630}, 43


def measure(case: Case, share: float, folder: Path) -> dict[str, float]:
    """Seconds. On a CPU, whose speed drifts, a bare step is timed at every logged line."""
    random = np.random.default_rng(0)
    counts = {name: max(round(share * count), CLASSES) for name, count in SIZES.items()}
    data = {
        name: (random.integers(0, 256, (count, *case.shape), np.uint8), np.arange(count) % CLASSES)
        for name, count in counts.items()
    }
    bare, callbacks = [], []
    if jax.default_backend() == "cpu":
        trainer = Trainer(case, augments=True)
        trainer()
        callbacks.append(lambda _: bare.append(seconds(trainer)))
    spans = []

    def note(event: str, start_time: float, end_time: float, **_: object) -> None:
        if "/compile/" in event:
            spans.append((start_time, end_time))

    jax.monitoring.register_event_time_span_listener(note)
    started = time.perf_counter()
    summary = capsjax.train(case.settings(), folder, data=data, callbacks=callbacks)
    whole, compiling = time.perf_counter() - started - sum(bare), _covered(spans)
    found = {"compiling": compiling, "the run, after compiling": whole - compiling}
    found["its steps, with their feed"] = summary["train_seconds"]
    return found | (
        {"as many bare steps": summary["steps"] * statistics.mean(bare)} if bare else {}
    )


def _covered(spans: list[tuple[float, float]]) -> float:
    """The time within any span. Those of nested functions overlap."""
    total = reached = 0.0
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.whole_run", description=__doc__)
    parser.add_argument("config")
    parser.add_argument("changes", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--share", type=float, default=1.0, help="of GTSRB's images")
    options = parser.parse_args()
    changes = tuple(tuple(each.split("=", 1)) for each in options.changes)
    case = Case(options.config, (32, 32, 3), CLASSES, changes=changes)
    sides = case.settings().data.stored_sides or case.shape[:2]
    logging.getLogger("capsjax").setLevel(logging.ERROR)
    reuse_memory_on_cpu()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CAPSJAX_CACHE_DIR"] = folder
        jax.config.update("jax_compilation_cache_dir", None)
        found = measure(case._replace(shape=(*sides, 3)), options.share, Path(folder) / "run")
    rows = [[name, f"{value:.1f} s"] for name, value in found.items()]
    print(f"{hardware()}\n\n{markdown_table([options.config, 'time'], rows)}")


if __name__ == "__main__":
    main()
