"""All that a machine with a GPU should check and time: `python -m benchmarks.gpu`.

It needs capsjax and PyTorch, but no network and no TFDS.
"""

import argparse
import os
import tempfile

from benchmarks.parts import run_parts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="try a small form of it without a GPU")
    on_cpu = parser.parse_args().cpu
    # Naming the platform makes JAX fail, where it would fall back to the CPU.
    os.environ["JAX_PLATFORMS"] = "cpu" if on_cpu else "cuda,cpu"
    batch = ["--batch=1"] if on_cpu else []
    rows = ["protocaps_convnet_32", *([] if on_cpu else ["gtsrb_modified", "gtsrb_dynamic"])]
    with tempfile.TemporaryDirectory() as folder:
        run_parts(
            {
                "Precision": ["benchmarks.precision"],
                "Quickstart": ["capsjax", "train", "--config=quickstart", f"--workdir={folder}"],
                "Convolutions": ["benchmarks.convolution", "--paths", *batch],
                "Steps": ["benchmarks.step", "--no-compile", *rows],
            }
        )


if __name__ == "__main__":
    main()
