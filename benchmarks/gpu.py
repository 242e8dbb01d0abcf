"""All that a machine with a GPU should check and time: `python -m benchmarks.gpu [PART...]`.

It needs capsjax and PyTorch, but no network. Each part is a process of its own, with the card to
itself. It prints each row as soon as that is known, so a part that is stopped keeps those rows.
"""

import argparse
import importlib.util
import os
import subprocess
import sys

from benchmarks.parts import run_parts

_STEPS = (
    *("gtsrb_modified", "gtsrb_modified_bfloat16", "gtsrb_dynamic", "gtsrb_dynamic_bfloat16"),
    *("protocaps_convnet_32", "protocaps_resnet20_32"),
)
PARTS = ("precision", "whole_run", *_STEPS)
_SMALL = ("model.width=8", "model.capsules=2", "train.batch_size=2")


def command(part: str, is_small: bool) -> list[str]:
    """The module that a part runs, and its arguments."""
    if part == "precision":
        return ["benchmarks.precision"]
    if part == "whole_run":
        small = [*_SMALL, "train.epochs=2", "--share=0.002"]
        return ["benchmarks.whole_run", "gtsrb_modified", *(small if is_small else [])]
    small = ["--no-compile", "--repeats=1", *(f"--set={change}" for change in _SMALL)]
    return ["benchmarks.step", part, *(small if is_small else [])]


def _has_card() -> bool:
    """Asked in another process, since this one must leave the card's memory to the parts."""
    asking = [sys.executable, "-c", "import jax; jax.devices('cuda')"]
    return subprocess.run(asking, capture_output=True, check=False).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {', '.join(PARTS)}")
    parser.add_argument("--cpu", action="store_true", help="try a small form of it without a GPU")
    parser.add_argument("--minutes", type=float, default=9.7, help="after which a part is stopped")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()!r}: choose from {', '.join(PARTS)}")
    os.environ["JAX_PLATFORMS"] = "cpu" if options.cpu else "cuda,cpu"
    os.environ["CAPSJAX_DATA_ON_DEVICE"] = "1"
    names = options.parts or PARTS
    if not (options.cpu or _has_card()):
        parser.error(
            "JAX finds no NVIDIA GPU. Install a CUDA extra, or try small forms with --cpu."
        )
    if set(names) & set(_STEPS) and not importlib.util.find_spec("torch"):
        parser.error('The steps are timed against PyTorch: pip install -e ".[benchmark]".')
    size = ", in a small form" if options.cpu else ""
    parts = {part + size: command(part, options.cpu) for part in names}
    if failed := run_parts(parts, 60 * options.minutes):
        raise SystemExit(f"Failed or out of time: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
