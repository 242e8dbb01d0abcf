"""Residual networks (He et al. 2016): ResNet-20 for small images, ResNet-18 and ResNet-50."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx

from capsjax.models.backbones.base import (
    Backbone,
    ConvNorm,
    FeatureMap,
    LayerFactory,
    Tensors,
    renamed,
)


class Block(nnx.Module):
    """Two 3x3 convolutions and a shortcut, which is projected or padded where it must widen."""

    def __init__(
        self,
        in_channels: int,
        width: int,
        stride: int,
        factory: LayerFactory,
        projects: bool = True,
    ) -> None:
        self.out_channels, self.added_channels = width, width - in_channels
        self.first = ConvNorm(in_channels, width, 3, factory, stride=stride)
        self.second = ConvNorm(width, width, 3, factory)
        self.projection = (
            ConvNorm(in_channels, width, 1, factory, stride=stride)
            if projects and self.added_channels
            else None
        )

    def __call__(self, features: FeatureMap) -> FeatureMap:
        return nnx.relu(self.second(nnx.relu(self.first(features))) + self._shortcut(features))

    def _shortcut(self, features: FeatureMap) -> FeatureMap:
        if self.projection is not None:
            return self.projection(features)
        if not self.added_channels:
            return features
        before = self.added_channels // 2
        padding = [(0, 0)] * 3 + [(before, self.added_channels - before)]
        return jnp.pad(features[:, ::2, ::2], padding)


class Bottleneck(nnx.Module):
    """Convolutions of 1x1, 3x3 and 1x1, whose middle has a quarter of the channels."""

    def __init__(self, in_channels: int, width: int, stride: int, factory: LayerFactory) -> None:
        self.out_channels = 4 * width
        self.first = ConvNorm(in_channels, width, 1, factory)
        self.second = ConvNorm(width, width, 3, factory, stride=stride)
        self.third = ConvNorm(width, 4 * width, 1, factory)
        self.projection = (
            ConvNorm(in_channels, 4 * width, 1, factory, stride=stride)
            if in_channels != 4 * width
            else None
        )

    def __call__(self, features: FeatureMap) -> FeatureMap:
        shortcut = features if self.projection is None else self.projection(features)
        narrow = nnx.relu(self.second(nnx.relu(self.first(features))))
        return nnx.relu(self.third(narrow) + shortcut)


def stages(
    block: Callable[..., Any], width: int, lengths: Sequence[int], factory: LayerFactory
) -> list[Any]:
    """The blocks of each stage. Each stage after the first halves the map and doubles the width."""
    blocks, channels = [], width
    for stage, length in enumerate(lengths):
        for place in range(length):
            stride = 2 if stage and not place else 1
            blocks.append(block(channels, width * 2**stage, stride, factory))
            channels = blocks[-1].out_channels
    return nnx.data(blocks)


class ResNet20(Backbone):
    """The CIFAR network, as Hahn et al. (2019) and ProtoCaps put it under capsules."""

    default_width = 16
    primary_kernel_size = 3
    first_capsule_stride = 2

    def __init__(
        self, image_shape: tuple[int, int, int], width: int, factory: LayerFactory
    ) -> None:
        self.stem = ConvNorm(image_shape[2], width, 3, factory)
        self.blocks = stages(partial(Block, projects=False), width, (3, 3, 3), factory)
        self.out_channels, self.stride = 4 * width, 4

    def __call__(self, images: FeatureMap) -> FeatureMap:
        features = nnx.relu(self.stem(images))
        for block in self.blocks:
            features = block(features)
        return features


class ResNet18(Backbone):
    """The ImageNet network. It reads grey images as colour, so that pretrained weights fit."""

    default_width = 64
    published_as = "resnet18"
    block: ClassVar[type[nnx.Module]] = Block
    stage_lengths: ClassVar[tuple[int, ...]] = (2, 2, 2, 2)

    def __init__(
        self, image_shape: tuple[int, int, int], width: int, factory: LayerFactory
    ) -> None:
        self.in_channels = 3 if image_shape[2] == 1 else image_shape[2]
        self.stem = ConvNorm(self.in_channels, width, 7, factory, stride=2)
        self.blocks = stages(self.block, width, self.stage_lengths, factory)
        self.out_channels, self.stride = self.blocks[-1].out_channels, 32

    @classmethod
    def from_published(cls, tensors: Tensors) -> Tensors:
        """From timm's names."""

        def block(match: re.Match[str]) -> str:
            return f"blocks.{sum(cls.stage_lengths[: int(match[1]) - 1]) + int(match[2])}"

        rules = (
            (r"^layer(\d)\.(\d+)", block),
            (r"^(conv|bn)1", r"stem.\1"),
            (r"(conv|bn)1", r"first.\1"),
            (r"(conv|bn)2", r"second.\1"),
            (r"(conv|bn)3", r"third.\1"),
            (r"downsample\.0", "projection.conv"),
            (r"downsample\.1", "projection.bn"),
            (r"conv\.weight", "conv.kernel"),
            (r"bn\.weight", "bn.scale"),
            (r"bn\.(running_)?", "norm."),
        )
        return {
            renamed(name, rules): tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor
            for name, tensor in tensors.items()
            if not name.startswith("fc.") and not name.endswith("num_batches_tracked")
        }

    def __call__(self, images: FeatureMap) -> FeatureMap:
        images = jnp.broadcast_to(images, (*images.shape[:-1], self.in_channels))
        features = nnx.relu(self.stem(images))
        features = nnx.max_pool(features, (3, 3), (2, 2), padding=((1, 1), (1, 1)))  # pyright: ignore[reportArgumentType]
        for block in self.blocks:
            features = block(features)
        return features


class ResNet50(ResNet18):
    """The same with bottleneck blocks, which stride in their 3x3 convolution, as timm's do."""

    published_as = "resnet50"
    block = Bottleneck
    stage_lengths = (3, 4, 6, 3)
