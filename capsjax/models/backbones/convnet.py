"""The plain backbone of Hahn et al. (2019), which ProtoCaps keeps."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from capsjax.models.backbones.base import Backbone, ConvNorm, FeatureMap, LayerFactory

_WIDTHS_AND_STRIDES = ((1, 1), (2, 2), (2, 1), (4, 2), (4, 1), (8, 2))


class ConvNet(Backbone):
    """Six 3x3 convolutions, each with batch normalisation and ReLU."""

    default_width = 16
    primary_kernel_size = 3

    def __init__(
        self, image_shape: tuple[int, int, int], width: int, factory: LayerFactory
    ) -> None:
        channels = image_shape[2]
        self.layers = nnx.data([])
        for multiple, stride in _WIDTHS_AND_STRIDES:
            self.layers.append(ConvNorm(channels, multiple * width, 3, factory, stride=stride))
            channels = multiple * width
        self.out_channels, self.stride = channels, 8

    def __call__(self, images: FeatureMap) -> FeatureMap:
        features = images
        for layer in self.layers:
            features = nnx.relu(layer(features))
        return features


class VolumeNet(ConvNet):
    """The same with 3x3x3 kernels, for a volume whose slices are stored as channels.

    The slices of the last feature volume become channels again, so that any head can follow.
    """

    def __init__(
        self, image_shape: tuple[int, int, int], width: int, factory: LayerFactory
    ) -> None:
        rows, columns, depth = image_shape
        super().__init__((rows, columns, 1), width, factory._replace(is_volume=True))
        self.out_channels *= self.primary_side(depth)

    def __call__(self, images: Float[Array, "batch height width depth"]) -> FeatureMap:
        features = super().__call__(jnp.moveaxis(images, 3, 1)[..., None])
        return jax.lax.collapse(jnp.moveaxis(features, 1, 3), 3)
