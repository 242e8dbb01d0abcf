"""The papers' networks in PyTorch, as baselines. They start from capsjax's own weights."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from capsjax.config import Config
from capsjax.data import Preprocessing


def torch_device() -> str:
    """The kind of device that JAX is using."""
    return "cuda" if jax.default_backend() == "gpu" else "cpu"


class TorchNetwork:
    """The loss of Hollósi et al.'s network (modified or dynamic routing) or of ProtoCaps.

    With `votes`, modified and dynamic routing form the vote tensor, as the papers write them.
    Without, they use capsjax's algebra.
    """

    def __init__(
        self,
        config: Config,
        preprocessing: Preprocessing,
        weights: Mapping[str, Any],
        *,
        votes: bool,
    ) -> None:
        device = torch_device()
        self.model, self.votes, self.normalize = config.model, votes, preprocessing.normalize
        self.moments = torch.tensor([preprocessing.mean, preprocessing.std], device=device)
        self.weights = {name: _converted(name, x, device) for name, x in weights.items()}

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        """Of uint8 images [batch, height, width, channels]."""
        pixels = images / 255
        if self.normalize == "per_image":
            deviation, mean = torch.std_mean(pixels, (1, 2, 3), correction=0, keepdim=True)
            pixels = (pixels - mean) / deviation
        elif self.normalize == "per_channel":
            pixels = (pixels - self.moments[0]) / self.moments[1]
        elif self.normalize != "unit":
            raise NotImplementedError(f"The baseline lacks data.normalize={self.normalize}.")
        pixels = pixels.permute(0, 3, 1, 2)  # channels stay last in memory
        if self.model.routing == "prototype":
            return functional.cross_entropy(self._protocaps(pixels), labels)
        lengths = self._capsnet(pixels)
        chosen = functional.one_hot(labels, lengths.shape[1]).bool()
        too_short, too_long = (0.9 - lengths).relu() ** 2, 0.5 * (lengths - 0.1).relu() ** 2
        return torch.where(chosen, too_short, too_long).sum(1).mean()

    def _conv(self, name: str, features: Tensor, stride: int, padding: int) -> Tensor:
        kernel, bias = self.weights[f"{name}/kernel"], self.weights.get(f"{name}/bias")
        return functional.conv2d(features, kernel, bias, stride, padding)

    def _norm(self, name: str, features: Tensor) -> Tensor:
        variables = [self.weights[f"{name}/{each}"] for each in ("mean", "var", "scale", "bias")]
        return functional.batch_norm(features, *variables, training=True)

    def _conv_norm(self, name: str, features: Tensor, stride: int = 1) -> Tensor:
        return self._norm(f"{name}/norm", self._conv(f"{name}/conv", features, stride, 1))

    def _capsnet(self, pixels: Tensor) -> Tensor:
        features = self._conv("backbone/conv", pixels, 1, 0).relu()
        features = self._conv("head/primary/conv", features, 2, 0)
        weights = self.weights["head/classes/layer/weights"]
        poses = squash(features.permute(0, 2, 3, 1).reshape(len(pixels), *weights.shape[:2]))
        is_dynamic, rounds = self.model.routing == "dynamic", self.model.iterations or 3
        if self.votes:
            votes = torch.einsum("bid,idje->bije", poses, weights)
        else:  # one input that stands for all, while they have the same couplings
            total = poses.flatten(1) @ weights.flatten(2).flatten(0, 1)
            votes = total.view(len(poses), 1, *weights.shape[2:])
            if is_dynamic:
                return _dynamic_without_votes(poses, weights, votes[:, 0], rounds).norm(dim=2)
        logits = votes.new_zeros(votes.shape[:3])
        for remaining in reversed(range(rounds)):
            total = (logits.softmax(2)[..., None] * votes).sum(1)
            out = squash(total) if is_dynamic else _exp_squash(total)
            if remaining and is_dynamic:
                logits = logits + (votes * out[:, None]).sum(3)
            elif remaining:
                logits = logits + out.norm(dim=2)[:, None]
        return out.norm(dim=2)

    def _backbone(self, features: Tensor) -> Tensor:
        if self.model.backbone == "convnet":
            for index in range(6):
                name = f"backbone/layers/{index}"
                features = self._conv_norm(name, features, 1 + index % 2).relu()
            return features
        features = self._conv_norm("backbone/stem", features).relu()
        for index in range(9):
            name, stride = f"backbone/blocks/{index}", 2 if index in (3, 6) else 1
            hidden = self._conv_norm(f"{name}/first", features, stride).relu()
            if stride == 2:
                added = features.shape[1] // 2
                features = functional.pad(features[..., ::2, ::2], (0, 0, 0, 0, added, added))
            features = (self._conv_norm(f"{name}/second", hidden) + features).relu()
        return features

    def _protocaps(self, pixels: Tensor) -> Tensor:
        features = self._conv_norm("head/primary/conv", self._backbone(pixels)).permute(0, 2, 3, 1)
        types = self.model.capsules
        poses = features[..., :-types].reshape(-1, types, self.model.capsule_dim)
        activations = features[..., -types:].reshape(-1, types, 1).sigmoid()
        for index in range(self.model.depth - 1):
            name = f"head/hidden/{index}/routing/layer/weights"
            projected = self._affine(f"{name}/projection", poses)
            logits = projected @ self.weights[f"{name}/prototypes"].T
            poses = poses + self._affine(f"{name}/output", logits.softmax(2).mT @ projected)
            poses = self._norm(f"head/hidden/{index}/norm", poses.flatten(1)).view_as(poses)
            activations = _mean(logits.sigmoid(), activations)[..., None]
        name = "head/classes/layer/weights"
        projected = self._affine(
            f"{name}/projection", poses.reshape(len(pixels), -1, poses.shape[2])
        )
        mean = _mean(projected, activations.reshape(len(pixels), -1, 1))
        return mean @ self.weights[f"{name}/prototypes"].T

    def _affine(self, name: str, poses: Tensor) -> Tensor:
        return functional.linear(poses, self.weights[name].T, self.weights[f"{name}_bias"])


def _dynamic_without_votes(poses: Tensor, weights: Tensor, total: Tensor, rounds: int) -> Tensor:
    """From the sum of the votes, by the agreement u·(Wᵀh) and the weighted sum W(c u)."""
    matrices = weights.permute(2, 0, 1, 3).flatten(1, 2)
    out = history = squash(total.transpose(0, 1) / len(matrices))
    for _ in range(rounds - 1):
        logits = ((history @ matrices.mT).unflatten(2, poses.shape[1:]) * poses).sum(3)
        out = squash((logits.softmax(0)[..., None] * poses).flatten(2) @ matrices)
        history = history + out
    return out.transpose(0, 1)


def _converted(name: str, array: Any, device: str) -> Tensor:
    tensor = torch.tensor(np.asarray(array), device=device)
    if name.endswith("/kernel"):
        tensor = tensor.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    return tensor.requires_grad_(not name.endswith(("/mean", "/var")))


def squash(vectors: Tensor) -> Tensor:
    length = vectors.norm(dim=-1, keepdim=True)
    return vectors * (length / (1 + length**2))


def _exp_squash(vectors: Tensor) -> Tensor:
    length = vectors.norm(dim=-1, keepdim=True)
    return vectors * (-torch.expm1(-length) / (length + 1e-7))


def _mean(values: Tensor, activations: Tensor) -> Tensor:
    return (activations * values).sum(1) / activations.sum(1)
