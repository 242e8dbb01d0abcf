"""All that a machine with a GPU should check and time, in ten minutes: `python -m benchmarks.gpu`.

It needs capsjax and PyTorch, but no network and no TFDS. First the precision is checked while
PyTorch compiles its baselines. Then each timed part has the card to itself.
"""

import argparse
import os
import time

from benchmarks.candidates import ROWS, SMALL
from benchmarks.parts import in_background, run_parts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="try a small form of it without a GPU")
    parser.add_argument("--minutes", type=float, default=9.7, help="after which it stops")
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    # Naming the platform makes JAX fail, where it would fall back to the CPU.
    os.environ["JAX_PLATFORMS"] = "cpu" if options.cpu else "cuda,cpu"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several processes share the card
    os.environ["CAPSJAX_DATA_ON_DEVICE"] = "1"
    steps, run = ["benchmarks.candidates"], ["benchmarks.whole_run", "gtsrb_modified"]
    warming = [[*steps, name, f"--warm={dtype}"] for name in ROWS for dtype in ROWS[name][0]]
    if options.cpu:
        steps, warming = [*steps, "--small"], [[*warming[0], "--small"]]
        run += [*(f"{key}={value}" for key, value in SMALL), "train.epochs=2", "--share=0.002"]
    untimed = time.monotonic() + 20 * options.minutes  # at most a third goes to those
    with in_background(warming, untimed):
        failed = run_parts({"Precision": ["benchmarks.precision"]}, untimed)
    failed += run_parts({"A whole run": run, "Steps": steps}, deadline)
    if failed:
        raise SystemExit(f"Failed or out of time: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
