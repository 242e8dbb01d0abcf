"""The waits that a user meets: `python -m benchmarks.latency [CONFIG...]`.

Importing, a step's compilation without and with the cache, and the prediction of one image.
"""

import argparse
import logging
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np

import capsjax
from benchmarks.timing import hardware, markdown_table, medians
from capsjax.data.named import DATASETS

# Every routing with weights of its own form, and the largest images of each paper.
CONFIGS = (
    *("quickstart", "gtsrb_modified", "gtsrb_heinsen", "smallnorb_dynamic", "imagewoof_protocaps"),
    *(f"fashion_mnist_{routing}" for routing in ("self", "em", "vb", "attention")),
)
COMMANDS = {
    "import jax": ["-c", "import jax"],
    "import capsjax.routing": ["-c", "import capsjax.routing"],
    "capsjax --help": ["-m", "capsjax", "--help"],
}


def command_rows() -> list[list[str]]:
    run = partial(subprocess.run, check=True, capture_output=True)
    times = medians({name: partial(run, [sys.executable, *x]) for name, x in COMMANDS.items()})
    return [[f"`{name}`", f"{seconds:.2f} s"] for name, seconds in times.items()]


def config_row(name: str, folder: Path) -> list[str]:
    config = capsjax.load_config(name)
    config.train.max_steps, config.data.validation_fraction = 1, 0.0
    if (source := config.data.source.removesuffix("_sample")) not in DATASETS:
        raise SystemExit(f"{name} names no dataset, so its images' size is unknown.")
    dataset = DATASETS[source]
    classes, shape = len(dataset.class_names), dataset.picture_format.shape
    images = np.random.default_rng(0).integers(0, 256, (classes, *shape), np.uint8)
    seconds = []
    for attempt in ("first", "second"):
        jax.clear_caches()  # only the cache on disk is left, as in a new process
        summary = capsjax.train(config, folder / attempt, data=(images, np.arange(classes)))
        seconds.append(f"{summary['compile_seconds']:.1f} s")
    predict = partial(capsjax.load(folder / "first").predict, images[:1])
    return [name, *seconds, f"{medians({'one': predict}, repeats=21)['one'] * 1e3:.1f} ms"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.latency", description=__doc__)
    parser.add_argument("configs", nargs="*", metavar="CONFIG", default=CONFIGS)
    names = parser.parse_args().configs
    logging.getLogger("capsjax").setLevel(logging.ERROR)
    commands = markdown_table(["command", "time"], command_rows())
    with tempfile.TemporaryDirectory() as folder:
        jax.config.update("jax_compilation_cache_dir", f"{folder}/cache")
        rows = [config_row(name, Path(folder, str(index))) for index, name in enumerate(names)]
    configs = markdown_table(["config", "compiles in", "cached", "one image"], rows)
    print(f"{hardware()}\n\n{commands}\n\n{configs}")


if __name__ == "__main__":
    main()
