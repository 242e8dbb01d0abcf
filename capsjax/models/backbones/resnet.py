"""Residual networks (He et al. 2016): ResNet-20 for small images, and ResNet-18."""

import jax.numpy as jnp
from flax import nnx

from capsjax.models.backbones.base import Backbone, ConvNorm, FeatureMap, LayerFactory


class Block(nnx.Module):
    """Two 3x3 convolutions and a shortcut, which is projected or padded where it must widen."""

    def __init__(
        self, in_channels: int, out_channels: int, factory: LayerFactory, *, projects: bool
    ) -> None:
        self.added_channels = out_channels - in_channels
        stride = 2 if self.added_channels else 1
        self.first = ConvNorm(in_channels, out_channels, 3, factory, stride=stride)
        self.second = ConvNorm(out_channels, out_channels, 3, factory)
        self.projection = (
            ConvNorm(in_channels, out_channels, 1, factory, stride=stride)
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


def _blocks(
    width: int, stages: int, length: int, factory: LayerFactory, *, projects: bool
) -> list[Block]:
    """Each stage after the first halves the map and doubles the channels."""
    widths = [width * 2**stage for stage in range(stages) for _ in range(length)]
    pairs = zip([width, *widths], widths, strict=False)
    return nnx.data([Block(*pair, factory, projects=projects) for pair in pairs])


class ResNet20(Backbone):
    """The CIFAR network, as Hahn et al. (2019) and ProtoCaps put it under capsules."""

    default_width = 16
    primary_kernel_size = 3
    first_capsule_stride = 2

    def __init__(
        self, image_shape: tuple[int, int, int], width: int, factory: LayerFactory
    ) -> None:
        self.stem = ConvNorm(image_shape[2], width, 3, factory)
        self.blocks = _blocks(width, 3, 3, factory, projects=False)
        self.out_channels, self.stride = 4 * width, 4

    def __call__(self, images: FeatureMap) -> FeatureMap:
        features = nnx.relu(self.stem(images))
        for block in self.blocks:
            features = block(features)
        return features


class ResNet18(Backbone):
    """The ImageNet network. It reads grey images as colour, so that pretrained weights fit."""

    default_width = 64

    def __init__(
        self, image_shape: tuple[int, int, int], width: int, factory: LayerFactory
    ) -> None:
        self.in_channels = 3 if image_shape[2] == 1 else image_shape[2]
        self.stem = ConvNorm(self.in_channels, width, 7, factory, stride=2)
        self.blocks = _blocks(width, 4, 2, factory, projects=True)
        self.out_channels, self.stride = 8 * width, 32

    def __call__(self, images: FeatureMap) -> FeatureMap:
        images = jnp.broadcast_to(images, (*images.shape[:-1], self.in_channels))
        features = nnx.relu(self.stem(images))
        features = nnx.max_pool(features, (3, 3), (2, 2), padding=((1, 1), (1, 1)))  # pyright: ignore[reportArgumentType]
        for block in self.blocks:
            features = block(features)
        return features
