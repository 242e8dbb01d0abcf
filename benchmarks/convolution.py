"""Single convolutions, forward and backward: `python -m benchmarks.convolution [--paths]`."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import torch

from benchmarks.timing import hardware, in_milliseconds, markdown_table, medians
from benchmarks.torch_networks import torch_device
from capsjax.conv import METHODS, conv2d
from capsjax.training.heap import reuse_memory


class Layer(NamedTuple):
    """A convolution on square maps."""

    batch: int
    side: int
    in_channels: int
    out_channels: int
    taps: int
    stride: int = 1
    padding: int = 1
    groups: int = 1


LAYERS = {
    "9x9, stride 2, 256 to 256 on 24x24": Layer(128, 24, 256, 256, 9, stride=2, padding=0),
    "3x3, 16 to 16 on 32x32": Layer(64, 32, 16, 16, 3),
    "3x3, 32 to 32 on 16x16": Layer(64, 16, 32, 32, 3),
    "3x3, 64 to 64 on 8x8": Layer(64, 8, 64, 64, 3),
    "3x3, 64 to 544 on 8x8": Layer(64, 8, 64, 544, 3),
    "3x3, stride 2, 32 to 64 on 16x16": Layer(64, 16, 32, 64, 3, stride=2),
    "5x5, depthwise, 120 on 8x8": Layer(64, 8, 120, 120, 5, padding=2, groups=120),
}


def _in_jax(layer: Layer, images: np.ndarray, kernel: np.ndarray, method: str) -> Callable:
    options = {"stride": layer.stride, "padding": layer.padding, "groups": layer.groups}

    @jax.jit
    def run(images: jax.Array, kernel: jax.Array) -> tuple[jax.Array, ...]:
        out, backward = jax.vjp(partial(conv2d, method=method, **options), images, kernel)
        return out, *backward(out)

    return partial(run, *jax.device_put((images, kernel)))


def _in_torch(layer: Layer, images: np.ndarray, kernel: np.ndarray) -> Callable:
    operands = [
        torch.tensor(x, device=torch_device())
        .contiguous(memory_format=torch.channels_last)
        .requires_grad_()
        for x in (images.transpose(0, 3, 1, 2), kernel.transpose(3, 2, 0, 1))
    ]

    def run() -> tuple[torch.Tensor, ...]:
        out = torch.conv2d(*operands, None, layer.stride, layer.padding, 1, layer.groups)
        by_images, by_kernel = torch.autograd.grad(out, operands, out.detach())
        maps = (x.permute(0, 2, 3, 1) for x in (out.detach(), by_images))
        return *maps, by_kernel.permute(2, 3, 1, 0)

    return run


def measure(layer: Layer, paths: Sequence[str] = ()) -> tuple[dict[str, float], float]:
    """Each side's seconds, and the largest relative difference of the output or a gradient."""
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    images = normal((layer.batch, layer.side, layer.side, layer.in_channels))
    kernel = normal((layer.taps, layer.taps, layer.in_channels // layer.groups, layer.out_channels))
    sides = {
        "capsjax": _in_jax(layer, images, kernel, "auto"),
        "PyTorch": _in_torch(layer, images, kernel),
    }
    difference = max(
        float(np.linalg.norm(np.asarray(ours) - theirs.cpu().numpy()) / theirs.norm().item())
        for ours, theirs in zip(sides["capsjax"](), sides["PyTorch"](), strict=True)
    )
    sides |= {path: _in_jax(layer, images, kernel, path) for path in paths}
    return medians(sides, repeats=3, turn=0.1), difference


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.convolution", description=__doc__)
    parser.add_argument("--paths", action="store_true", help="time every path: slow on a CPU")
    parser.add_argument("--batch", type=int, help="in place of each layer's own")
    options = parser.parse_args()
    paths = [method for method in METHODS if method != "auto"] if options.paths else []
    reuse_memory()
    results = {
        name: measure(layer._replace(batch=options.batch or layer.batch), paths)
        for name, layer in LAYERS.items()
    }
    cells = [
        [name, *map(in_milliseconds, times.values()), f"{difference:.0e}"]
        for name, (times, difference) in results.items()
    ]
    header = ["layer", "capsjax", "PyTorch", *paths, "difference"]
    print(f"{hardware()}\n\n{markdown_table(header, cells)}")


if __name__ == "__main__":
    main()
