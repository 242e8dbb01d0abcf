"""What backbones share."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from capsjax.layers.capsules import ConvCapsules
from capsjax.layers.conv import Conv, VolumeConv
from capsjax.layers.description import Method
from capsjax.layers.norm import BatchNorm

FeatureMap = Float[Array, "batch height width channels"]
Tensors = dict[str, np.ndarray]


class LayerFactory(NamedTuple):
    """Makes layers with one network's compute type, convolution method and random keys."""

    dtype: DTypeLike
    convolution: str
    rngs: nnx.Rngs
    is_signal: bool = False
    is_volume: bool = False

    def conv(self, in_channels: int, out_channels: int, kernel_size: int, **options: Any) -> Conv:
        """For a signal the kernel has one row, which holds all nine weights of a padded 3x3."""
        options |= {"method": self.convolution, "dtype": self.dtype, "rngs": self.rngs}
        if self.is_signal:
            padding = options.pop("padding", 0)
            taps = 9 if kernel_size == 3 and padding else kernel_size
            border = padding + (taps - kernel_size) // 2
            return Conv(in_channels, out_channels, (1, taps), padding=(0, border), **options)
        kind = VolumeConv if self.is_volume else Conv
        return kind(in_channels, out_channels, kernel_size, **options)

    def capsules(
        self, method: Method, options: Mapping[str, Any], *sizes: int, **window: Any
    ) -> ConvCapsules:
        """A hidden capsule layer, whose `sizes` and `window` are as `ConvCapsules` takes them."""
        own: Any = {"convolution": self.convolution, "dtype": self.dtype, "rngs": self.rngs}
        return ConvCapsules(method, *sizes, options=options, **own, **window)

    def batch_norm(self, features: int) -> BatchNorm:
        return BatchNorm(features, dtype=self.dtype, rngs=self.rngs)

    def linear(self, in_features: int, out_features: int) -> nnx.Linear:
        return nnx.Linear(in_features, out_features, dtype=self.dtype, rngs=self.rngs)


class ConvNorm(nnx.Module):
    """A convolution that keeps the map's size at stride 1, then batch normalisation."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        factory: LayerFactory,
        **options: Any,
    ) -> None:
        self.conv = factory.conv(
            in_channels,
            out_channels,
            kernel_size,
            padding=kernel_size // 2,
            use_bias=False,
            **options,
        )
        self.norm = factory.batch_norm(out_channels)

    def __call__(self, features: FeatureMap) -> FeatureMap:
        return self.norm(self.conv(features))


class Backbone(nnx.Module):
    """Turns images into a feature map. Built as `Backbone(image_shape, width, factory)`."""

    default_width: ClassVar[int]
    primary_dim: ClassVar[int] = 16
    primary_kernel_size: ClassVar[int] = 1
    first_capsule_stride: ClassVar[int] = 1
    published_as: ClassVar[str | None] = None  # its name in a pretrained model's config.json

    out_channels: int
    stride: int  # of the whole backbone

    def __call__(self, images: FeatureMap) -> FeatureMap:
        raise NotImplementedError

    @classmethod
    def from_published(cls, tensors: Tensors) -> Tensors:
        """A pretrained model's tensors, with this module's names and axes."""
        raise NotImplementedError

    def primary_conv(self, channels: int, factory: LayerFactory) -> Conv | ConvNorm:
        """The layer that makes primary capsules of this backbone's features."""
        return ConvNorm(self.out_channels, channels, self.primary_kernel_size, factory)

    def primary_sides(self, image_shape: tuple[int, int, int]) -> list[int]:
        """The height and width of the map of primary capsules."""
        return [self.primary_side(side) for side in image_shape[:2]]

    def primary_side(self, image_side: int) -> int:
        return -(-image_side // self.stride)

    def centres(self, image_sides: tuple[int, int]) -> tuple[Any, Any]:
        """In pixels, the centre of the first primary capsule's receptive field, and the stride."""
        return 0, self.stride


def renamed(name: str, rules: Iterable[tuple[str, Any]]) -> str:
    """A PyTorch name after each pattern's replacement in turn, as a path of our attributes."""
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name.replace(".", "/")
