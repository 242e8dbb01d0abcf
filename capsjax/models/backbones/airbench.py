"""A shallow, wide network that learns in few epochs, after Jordan's airbench (2024)."""

import itertools
import math
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from capsjax.layers.norm import BatchNorm
from capsjax.models.backbones.base import Backbone, ConvNorm, FeatureMap, LayerFactory

_WIDTH_MULTIPLES = (1, 4, 4)
_EPSILON = 5e-4  # added to each variance, which limits the gain of components that are mostly noise


class Whitening(nnx.Module):
    """Each 2x2 patch's cosine transform, over rows, columns and channels, standardised.

    Jordan takes the eigenvectors of the training patches. Those of natural images are close to
    cosines, which need no pass over the data.
    """

    def __init__(self, channels: int, factory: LayerFactory) -> None:
        self.patch = (1 if factory.is_signal else 2, 2, channels)
        self.out_channels = math.prod(self.patch)
        self.norm = BatchNorm(
            self.out_channels, affine=False, dtype=factory.dtype, rngs=factory.rngs
        )
        self.norm.epsilon = _EPSILON

    def __call__(self, images: FeatureMap) -> FeatureMap:
        _, height, width, _ = images.shape
        padded = _edge_padded(images, self.patch[0] - 1, self.patch[1] - 1)
        shifted = [padded[:, y : y + height, x : x + width] for y, x in np.ndindex(self.patch[:2])]
        basis = reduce(np.kron, map(_cosines, self.patch)).astype(np.float32)
        # The finest components are small differences, which a GPU's default precision would blur.
        return self.norm(jnp.matmul(jnp.concatenate(shifted, -1), basis, precision="highest"))


class Stage(nnx.Module):
    """Two 3x3 convolutions, with max pooling after the first."""

    def __init__(self, in_channels: int, out_channels: int, factory: LayerFactory) -> None:
        self.conv = factory.conv(
            in_channels, out_channels, 3, padding=1, use_bias=False, kernel_init=_partial_identity
        )
        self.norm = factory.batch_norm(out_channels)
        self.second = ConvNorm(
            out_channels, out_channels, 3, factory, kernel_init=_partial_identity
        )

    def __call__(self, features: FeatureMap) -> FeatureMap:
        features = nnx.relu(self.norm(_max_pooled(self.conv(features))))
        return nnx.relu(self.second(features))


class Airbench(Backbone):
    """Whitening, then three stages that each halve the map."""

    default_width = 64

    def __init__(
        self, image_shape: tuple[int, int, int], width: int, factory: LayerFactory
    ) -> None:
        self.whitening = Whitening(image_shape[2], factory)
        widths = [
            2 * self.whitening.out_channels,
            *(multiple * width for multiple in _WIDTH_MULTIPLES),
        ]
        self.stages = nnx.data([Stage(*pair, factory) for pair in itertools.pairwise(widths)])
        self.out_channels, self.stride = widths[-1], 8

    def __call__(self, images: FeatureMap) -> FeatureMap:
        white = self.whitening(images)
        features = nnx.relu(jnp.concatenate([white, -white], -1))  # both signs, so nothing is lost
        for stage in self.stages:
            features = stage(features)
        return features

    def centres(self, image_sides: tuple[int, int]) -> tuple[int, int]:
        return self.stride // 2, self.stride


def _cosines(size: int) -> Float[np.ndarray, "places frequencies"]:
    """The orthonormal basis of the DCT-II."""
    waves = np.cos(np.pi / size * np.outer(np.arange(size) + 0.5, np.arange(size)))
    return waves / np.linalg.norm(waves, axis=0)


def _partial_identity(
    key: PRNGKeyArray, shape: tuple[int, int, int, int], dtype: DTypeLike
) -> Float[Array, "rows columns in_channels out_channels"]:
    """The first outputs copy the inputs, if all of those fit. The others are random."""
    rows, columns, inputs, outputs = shape
    bound = 1 / math.sqrt(rows * columns * inputs)
    kernel = jax.random.uniform(key, shape, dtype, -bound, bound)
    if inputs > outputs:
        return kernel
    copies = np.zeros((rows, columns, inputs, inputs), dtype)
    copies[rows // 2, columns // 2] = np.eye(inputs)
    return kernel.at[..., :inputs].set(copies)


def _max_pooled(features: FeatureMap) -> FeatureMap:
    """The maximum of each 2x2 block, the last of which may be cut short."""
    batch, height, width, channels = features.shape
    even = _edge_padded(features, height % 2, width % 2)
    return even.reshape(batch, -(-height // 2), 2, -(-width // 2), 2, channels).max((2, 4))


def _edge_padded(features: FeatureMap, rows: int, columns: int) -> FeatureMap:
    return jnp.pad(features, [(0, 0), (0, rows), (0, columns), (0, 0)], mode="edge")
