"""5,000 small steps of a run, watching memory and compilations: `python -m benchmarks.soak`."""

import argparse
import logging
import tempfile
import threading
from pathlib import Path

import jax.monitoring
import psutil

import capsjax
from benchmarks.timing import hardware, markdown_table
from capsjax.runs.metrics import read_metrics

STRETCHES = 10
ALLOWED_GROWTH = 0.03


def soak(steps: int, folder: Path) -> list[tuple[int, int, int]]:
    """The step, resident bytes and compilations so far, twice a second."""
    config = capsjax.load_config("quickstart")
    config.data.image_size, config.data.augment.pad = 16, 1
    config.model.width, config.model.capsules = 4, 4
    config.train.batch_size, config.train.epochs, config.train.max_steps = 16, 1000, steps
    compilations, samples, done = [], [], threading.Event()

    def note(event: str, duration_secs: float, **_: object) -> None:
        if event.endswith("backend_compile_duration"):
            compilations.append(duration_secs)

    def watch() -> None:
        while not done.wait(0.5):
            if lines := read_metrics(folder):
                resident = psutil.Process().memory_info().rss
                samples.append((lines[-1]["step"], resident, len(compilations)))

    jax.monitoring.register_event_duration_secs_listener(note)
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        capsjax.train(config, folder)
    finally:
        done.set()
        watcher.join()
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    steps = parser.parse_args().steps
    logging.getLogger("capsjax").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        samples = soak(steps, Path(folder))
    # The last sample of each stretch, short of the run's closing evaluation.
    marks = {step * STRETCHES // steps: (step, *rest) for step, *rest in samples if step < steps}
    rows = [[step, f"{size / 1e6:,.0f} MB", count] for step, size, count in marks.values()]
    print(f"{hardware()}\n\n{markdown_table(['step', 'resident', 'compilations'], rows)}")

    # The first evaluation and the first checkpoints compile and allocate.
    settled = [mark for mark in marks.values() if mark[0] >= 0.25 * steps]
    if len(settled) < 2 or not settled[0][2]:
        raise SystemExit("Too little was seen to judge: raise --steps.")
    (_, first_size, first_count), (_, size, count) = settled[0], settled[-1]
    if count > first_count or size > (1 + ALLOWED_GROWTH) * first_size:
        raise SystemExit("Memory has grown, or something was compiled again.")


if __name__ == "__main__":
    main()
