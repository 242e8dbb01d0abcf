"""Segmenters' losses and gradients beside plain PyTorch's: `python -m benchmarks.segmentation`.

Both sides have the same weights and random windows, and must agree. PyTorch's memory is what it
keeps for the backward pass, which is less than its peak.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
import torch.nn.functional as F

from benchmarks import torch_networks
from benchmarks.segmenters import Segmenter
from benchmarks.timing import hardware, in_milliseconds, markdown_table, medians
from capsjax.models.architectures.segcaps import LAYERS
from capsjax.training.heap import reuse_memory

Tensors = dict[str, torch.Tensor]


class Row(NamedTuple):
    name: str
    seconds: float
    torch_seconds: float
    bytes: int
    torch_bytes: int


def _capsules(
    weights: Tensors, name: str, poses: torch.Tensor, options: dict[str, Any]
) -> torch.Tensor:
    """`poses` are [types, batch, height, width, dim]."""
    kernel, bias = weights[f"{name}/votes/kernel"], weights[f"{name}/bias"]
    maps = poses.flatten(0, 1).permute(0, 3, 1, 2)
    if options.get("upsample"):
        votes = F.conv_transpose2d(maps, kernel, stride=2, padding=1)
    else:
        votes = F.conv2d(maps, kernel, None, options.get("stride", 1), kernel.shape[-1] // 2)
    votes = votes.permute(0, 2, 3, 1).unflatten(0, poses.shape[:2]).unflatten(-1, bias.shape)
    logits = torch.zeros(votes.shape[:-1])
    for left in reversed(range(options.get("iterations", 3))):
        out = torch_networks.squash((logits.softmax(-1)[..., None] * votes).sum(0) + bias)
        logits = logits + (votes * out).sum(-1) if left else logits
    return out.permute(3, 0, 1, 2, 4)


def _segcaps(weights: Tensors, images: torch.Tensor) -> torch.Tensor:
    stem = F.conv2d(images, weights["stem/kernel"], weights["stem/bias"], padding=2).relu()
    maps = [stem.permute(0, 2, 3, 1)[None]]
    for number, (*_, options, skip) in enumerate(LAYERS):
        poses = _capsules(weights, f"layers/{number}", maps[-1], options)
        maps.append(poses if skip is None else torch.cat([poses, maps[skip]]))
    # With one output, further iterations change nothing.
    length = _capsules(weights, "readout", maps[-1], {"iterations": 1})[0].norm(dim=-1)
    return torch.stack([0 * length, (length + 1e-7).log() - (1 - length + 1e-7).log()], 1)


def _unet(weights: Tensors, images: torch.Tensor) -> torch.Tensor:
    def conv(name: str, x: torch.Tensor, stride: int = 1) -> torch.Tensor:
        kernel, norm = weights[f"{name}/conv/kernel"], f"{name}/norm"
        x = F.conv3d(x, kernel, None, stride, kernel.shape[-1] // 2)
        return F.batch_norm(x, None, None, weights[f"{norm}/scale"], weights[f"{norm}/bias"], True)

    def low(number: int, x: torch.Tensor, stride: int = 1) -> torch.Tensor:
        return conv(f"low/{number}/conv", x.relu(), stride)

    def doubled(x: torch.Tensor) -> torch.Tensor:
        return F.interpolate(x, scale_factor=2)

    full = conv("stem", images).relu()
    half = conv("at_half", conv("to_half", full, 2).relu()).relu()
    quarter = conv("primary", half, 2)
    quarter = quarter + low(0, quarter)
    eighth = low(1, quarter, 2)
    for number in (2, 3):
        eighth = eighth + low(number, eighth)
    quarter = quarter + doubled(eighth)
    quarter = quarter + low(4, quarter)
    half = conv("half_again", half + doubled(conv("from_quarter", quarter.relu()))).relu()
    full = conv("full_again", full + doubled(conv("from_half", half))).relu()
    return (full.movedim(1, -1) @ weights["readout/kernel"] + weights["readout/bias"]).movedim(
        -1, 1
    )


def _loss(logits: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
    shares, truth = logits.softmax(1)[:, 1], masks.float()
    dice = (2 * (shares * truth).sum() + 1) / ((shares + truth).sum() + 1)
    return F.cross_entropy(logits, masks) + 1 - dice


def _converted(array: Any, is_volume: bool) -> torch.Tensor:
    """With PyTorch's axes, and channels last in memory."""
    x = torch.tensor(np.asarray(array))
    if x.ndim == 4 and is_volume:
        x = x.unflatten(2, (len(x), -1)).permute(4, 3, 2, 0, 1)
        x = x.contiguous(memory_format=torch.channels_last_3d)
    elif x.ndim == 4:
        if len(x) == 2:  # tap t of corner c is tap 2(1 − t) + c of the transposed convolution
            x = x.flip(0, 1).unflatten(3, (2, 2, -1)).permute(0, 3, 1, 4, 5, 2)
            x = x.reshape(4, 4, *x.shape[-2:])
        x = x.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    return x.requires_grad_()


def measure(name: str, ours: Segmenter, network: Callable[..., torch.Tensor]) -> Row:
    images, masks = (torch.tensor(x) for x in ours.batch)
    weights = {key: _converted(x, images.ndim == 5) for key, x in ours.trained.items()}

    def theirs() -> tuple[float, tuple[torch.Tensor, ...]]:
        loss = _loss(network(weights, images.movedim(-1, 1)), masks.long())
        return loss.item(), torch.autograd.grad(loss, [*weights.values()])

    kept = {}

    def keep(x: torch.Tensor) -> torch.Tensor:
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        loss, gradients = theirs()
    step = jax.jit(ours.gradient).lower(ours.trained, ours.batch).compile()
    own_loss, own_gradients = step(ours.trained, ours.batch)
    sizes = [sum(float((x**2).sum()) for x in each) for each in (own_gradients.values(), gradients)]
    np.testing.assert_allclose([own_loss, sizes[0]], [loss, sizes[1]], rtol=5e-3)
    times = medians({0: lambda: step(ours.trained, ours.batch), 1: theirs}, repeats=3, turn=1)
    memory: Any = step.memory_analysis()
    return Row(name, times[0], times[1], memory.temp_size_in_bytes, sum(kept.values()))


def rows() -> Iterator[Row]:
    yield measure("SegCaps, 1 x 128x128", Segmenter("segcaps", (128, 128)), _segcaps)
    control = Segmenter("segment", (32, 32, 32), {"model.routing": "pooling"})
    yield measure("U-Net, 4 x 32x32x32", control, _unet)


def main() -> None:
    reuse_memory()
    cells = [
        [
            row.name,
            in_milliseconds(row.seconds),
            f"{row.torch_seconds / row.seconds:.2f}x",
            *(f"{x / 1e6:,.0f} MB" for x in (row.bytes, row.torch_bytes)),
        ]
        for row in rows()
    ]
    header = ("network", "capsjax", "against plain PyTorch", "scratch memory", "PyTorch keeps")
    print(f"{hardware()}\n\n{markdown_table(header, cells)}")


if __name__ == "__main__":
    main()
