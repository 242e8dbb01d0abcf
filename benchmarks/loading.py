"""Time and memory to load a folder of images, and one of ten times as many.

    python benchmarks/loading.py [--images 5000] [--folder DIR]

Each figure comes from a fresh process. Fails if the larger folder takes over 12 times as long, or
if streaming it takes more memory than the cap that docs/data.md states.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

MEMORY_CAP_MIB = 400
TIME_RATIO = 12
BATCH_SIZE = 128


class Measure(NamedTuple):
    seconds: float
    batch_milliseconds: float
    peak_mib: float
    streamed: bool


def write_images(folder: Path, count: int) -> None:
    """JPEG files of 160x120 pixels in ten classes. Those that exist are kept."""
    for index in range(count):
        path = folder / str(index % 10) / f"{index}.jpg"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            blobs = np.random.default_rng(index).integers(0, 256, (12, 16, 3), np.uint8)
            Image.fromarray(blobs).resize((160, 120), Image.Resampling.BILINEAR).save(path)


def load_and_read(folder: Path, cache: str) -> Measure:
    """Loads the folder at 64x64, then gathers every batch of a shuffled epoch."""
    from capsjax.config.schema import DataConfig
    from capsjax.data import BatchOrder, load_dataset

    os.environ["CAPSJAX_CACHE_DIR"] = cache
    start = time.perf_counter()
    train = load_dataset(DataConfig(source=str(folder), image_size=64)).train
    loaded = time.perf_counter()
    order = BatchOrder(train.labels, BATCH_SIZE, seed=0)
    for step in range(order.steps_per_epoch):
        train.images[order.indices(step)]
    batch = (time.perf_counter() - loaded) / order.steps_per_epoch
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak /= 2**20 if sys.platform == "darwin" else 2**10
    return Measure(loaded - start, 1000 * batch, peak, not isinstance(train.images, np.ndarray))


def measure(folder: Path, cache: str) -> Measure:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(load_and_read, folder, cache).result()


def report(folder: Path, count: int, repeats: int) -> tuple[float, float]:
    """Prints a row. Returns the median seconds of a first load, and the peak memory if streamed."""
    firsts, cached = [], []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as cache:
            firsts.append(measure(folder, cache))
            cached.append(measure(folder, cache))
    first = statistics.median(each.seconds for each in firsts)
    again = statistics.median(each.seconds for each in cached)
    batch = statistics.median(each.batch_milliseconds for each in cached)
    peak, streamed = max(each.peak_mib for each in firsts + cached), firsts[0].streamed
    place = "streamed" if streamed else "in memory"
    print(
        f"| {count:,} | {count * 64 * 64 * 3 / 2**20:.0f} MiB, {place} "
        f"| {first:.2f} s | {again:.2f} s | {batch:.2f} ms | {peak:.0f} MiB |"
    )
    return first, peak if streamed else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000, help="in the smaller folder")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keeps the images there for the next run")
    arguments = parser.parse_args()
    print(f"| Images | Decoded | First load | Cached load | Batch of {BATCH_SIZE} | Peak memory |")
    print("| ---: | --- | ---: | ---: | ---: | ---: |")
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for count in (arguments.images, 10 * arguments.images):
            folder = (arguments.folder or Path(scratch)) / str(count)
            write_images(folder, count)
            results.append(report(folder, count, arguments.repeats))
    (small, _), (large, peak) = results
    print(f"\nTen times the images take {large / small:.1f} times as long.")
    if large > TIME_RATIO * small or peak > MEMORY_CAP_MIB:
        sys.exit(f"That is beyond {TIME_RATIO} times, or beyond {MEMORY_CAP_MIB} MiB.")


if __name__ == "__main__":
    main()
