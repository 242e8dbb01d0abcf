"""From a network's last capsules to an output that is no class's score."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from capsjax.config.schema import ModelConfig
from capsjax.layers.description import Method
from capsjax.models.backbones.base import LayerFactory
from capsjax.models.heads import Output

_POOLED_CODE = 128  # as many numbers as the default capsules' poses hold
_CELLS, _CELL_WIDTH = 64, 32  # of the map that a drawing starts from


def last_capsules(config: ModelConfig, method: Method | None) -> int:
    """How many take the classes' place. With one for a single number, nothing would be routed."""
    return config.capsules if method else _POOLED_CODE


class Readout(nnx.Module):
    """A linear map of the last capsules' poses and activations or, for an image, a decoder."""

    def __init__(
        self,
        shape: tuple[int, ...],
        config: ModelConfig,
        method: Method | None,
        factory: LayerFactory,
    ) -> None:
        dim = config.capsule_dim if method and method.class_poses else 0
        size, self.shape = last_capsules(config, method) * (dim + 1), shape
        self.size, is_image = size, len(shape) == 3
        self.layer = (
            Drawing(size, shape, factory) if is_image else factory.linear(size, math.prod(shape))
        )

    def __call__(self, output: Output) -> Output:
        code = output.scores if output.capsules else output.logits
        if output.poses is not None:
            code = jnp.concatenate([code, jax.lax.collapse(output.poses, 1).astype(code.dtype)], 1)
        values = self.layer(code).astype(jnp.float32).reshape(code.shape[0], *self.shape)
        last = [dataclasses.replace(layer, name="output") for layer in output.capsules[-1:]]
        capsules = (*output.capsules[:-1], *last)
        return output._replace(scores=values, logits=values, capsules=capsules)


class Drawing(nnx.Module):
    """Spreads a code over a small map, each of whose cells draws its patch of the image.

    Sabour et al.'s dense decoder would have 150 million weights for a photograph.
    """

    def __init__(self, size: int, shape: tuple[int, ...], factory: LayerFactory) -> None:
        height, width, channels = self.shape = shape
        rows = min(height, math.isqrt(_CELLS))
        self.grid = (rows, min(width, _CELLS // rows))
        self.patch = (-(-height // rows), -(-width // self.grid[1]))
        self.cells = factory.linear(size, math.prod(self.grid) * _CELL_WIDTH)
        self.conv = factory.conv(_CELL_WIDTH, 2 * _CELL_WIDTH, 3, padding=1)
        self.pixels = factory.linear(2 * _CELL_WIDTH, math.prod(self.patch) * channels)

    def __call__(
        self, code: Float[Array, "batch size"]
    ) -> Float[Array, "batch height width channels"]:
        batch, (height, width, channels) = code.shape[0], self.shape
        cells = nnx.relu(self.cells(code)).reshape(batch, *self.grid, _CELL_WIDTH)
        patches = self.pixels(nnx.relu(self.conv(cells)))
        patches = patches.reshape(batch, *self.grid, *self.patch, channels).swapaxes(2, 3)
        whole = jax.lax.collapse(jax.lax.collapse(patches, 3, 5), 1, 3)
        return 0.5 + whole[:, :height, :width]  # unbounded, since raw values lie beyond 0 and 1
