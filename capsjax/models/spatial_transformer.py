"""A spatial transformer (Jaderberg et al. 2015), which aligns each image before the backbone."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from capsjax.models.backbones.base import ConvNorm, FeatureMap, LayerFactory

Transforms = Float[Array | np.ndarray, "batch 2 3"]
"""From a result's (row, column, 1) to the image's (row, column), each from −1 to 1."""

_WIDTHS = (16, 32, 32)  # of convolutions with stride 2
_MOST_CELLS = 16  # on a larger map, more layers follow
_GAIN = 0.04  # keeps one step of the optimiser from moving the window off the image


class SpatialTransformer(nnx.Module):
    """A small network chooses an affine map for each image, starting from the identity."""

    def __init__(self, image_shape: tuple[int, int, int], factory: LayerFactory) -> None:
        *sides, channels = image_shape
        self.layers = nnx.data([])
        while len(self.layers) < len(_WIDTHS) or math.prod(sides) > _MOST_CELLS:
            width = _WIDTHS[min(len(self.layers), len(_WIDTHS) - 1)]
            self.layers.append(ConvNorm(channels, width, 3, factory, stride=2))
            sides, channels = [-(-side // 2) for side in sides], width
        # In float32 under any compute type: bfloat16 cannot place a sample between pixels.
        self.change = nnx.Linear(
            math.prod(sides) * channels, 6, kernel_init=nnx.initializers.zeros, rngs=factory.rngs
        )

    def __call__(self, images: FeatureMap) -> FeatureMap:
        return resampled(images, self.transforms(images))

    def transforms(self, images: FeatureMap) -> Transforms:
        features = images
        for layer in self.layers:
            features = nnx.relu(layer(features))
        change = self.change(features.reshape(images.shape[0], -1))
        return np.eye(2, 3, dtype=np.float32) + _GAIN * change.reshape(-1, 2, 3)


def resampled(images: FeatureMap, transforms: Transforms) -> FeatureMap:
    """Bilinear samples (Eq. 5) at the transformed grid (Eq. 1).

    Outside the image the border's pixels repeat, where the paper has zeros.
    """
    _, height, width, channels = images.shape
    down, across = (np.linspace(-1, 1, side, dtype=np.float32) for side in (height, width))

    def neighbours(coefficients: Array, side: int) -> tuple[Array, Array, Array]:
        places = coefficients[0] * down[:, None] + coefficients[1] * across + coefficients[2]
        places = jnp.clip((places + 1) * (side - 1) / 2, 0, side - 1)
        before = jnp.floor(places)
        index = before.astype(jnp.int32)
        return index, jnp.minimum(index + 1, side - 1), (places - before)[..., None]

    def one(image: Array, transform: Array) -> Array:
        top, bottom, bottom_share = neighbours(transform[0], height)
        left, right, right_share = neighbours(transform[1], width)
        pixels = image.reshape(-1, channels)

        def along(row: Array) -> Array:
            near, far = (jnp.take(pixels, row * width + x, 0, mode="clip") for x in (left, right))
            return near + right_share * (far - near)

        return (1 - bottom_share) * along(top) + bottom_share * along(bottom)

    return jax.vmap(one)(images, jnp.asarray(transforms))
