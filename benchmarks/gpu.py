"""All that a machine with a GPU should check and time: `python -m benchmarks.gpu`.

It needs capsjax and PyTorch, but no network and no TFDS.
"""

import argparse
import os
import tempfile

from benchmarks.parts import run_parts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="try the command without a GPU")
    # Naming the platform makes JAX fail, where it would fall back to the CPU.
    os.environ["JAX_PLATFORMS"] = "cpu" if parser.parse_args().cpu else "cuda,cpu"
    with tempfile.TemporaryDirectory() as folder:
        run_parts(
            {
                "Precision": ["benchmarks.precision"],
                "Quickstart": ["capsjax", "train", "--config=quickstart", f"--workdir={folder}"],
                "Convolutions": ["benchmarks.convolution"],
                "Steps": [
                    *("benchmarks.step", "--no-compile"),
                    *("gtsrb_modified", "gtsrb_dynamic", "protocaps_convnet_32"),
                ],
            }
        )


if __name__ == "__main__":
    main()
