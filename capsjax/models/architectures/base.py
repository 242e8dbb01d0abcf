"""What the published networks share."""

from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from capsjax.config.schema import ModelConfig
from capsjax.errors import CapsjaxError
from capsjax.layers.description import Method
from capsjax.models.backbones.base import LayerFactory
from capsjax.models.decoder import Decoder
from capsjax.models.heads import Output
from capsjax.models.spec import Spec


class Architecture(nnx.Module):
    """A whole network. With its keywords bound, it is a `network(spec, rngs)` like a user's own.

    Attributes:
        routings: those that it can be built with, the published one first.
        least_side: of an image.
        default_width: of its first convolution.
    """

    routings: ClassVar[tuple[str, ...]]
    least_side: ClassVar[int]
    default_width: ClassVar[int]

    def __init__(
        self, spec: Spec, rngs: nnx.Rngs, *, config: ModelConfig, method: Method, dtype: DTypeLike
    ) -> None:
        height, width, channels = spec.inputs.shape
        if min(height, width) < self.least_side:
            raise CapsjaxError(
                f"Images of {height}x{width} are too small for model.architecture="
                f"{config.architecture}, whose minimum is {self.least_side}x{self.least_side}. "
                "Raise data.image_size."
            )
        factory = LayerFactory(jnp.dtype(dtype), config.convolution, rngs)
        self.exclusive = spec.most_labels == 1
        self.build(spec, config, method, factory)
        sizes = (len(spec.class_names), config.capsule_dim, (height, width, channels))
        self.decoder = Decoder(*sizes, factory, spec.most_labels) if config.decoder else None

    def build(self, spec: Spec, config: ModelConfig, method: Method, factory: LayerFactory) -> None:
        raise NotImplementedError

    def __call__(self, images: Float[Array, "batch height width channels"]) -> Output:
        raise NotImplementedError
