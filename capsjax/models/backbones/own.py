"""A user's own module as a backbone."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from capsjax.errors import CapsjaxError
from capsjax.importing import imported
from capsjax.models.backbones.base import Backbone, FeatureMap, LayerFactory


def find_module(name: str) -> type:
    kind = imported(name, "backbone")
    if not (isinstance(kind, type) and issubclass(kind, nnx.Module)):
        raise CapsjaxError(f"A backbone must be a subclass of flax.nnx.Module, and {name} is not.")
    return kind


class OwnBackbone(Backbone):
    """Holds `Class(image_shape, rngs=rngs)`, and finds its feature map's shape by tracing."""

    def __init__(self, name: str, image_shape: tuple[int, int, int], factory: LayerFactory) -> None:
        kind = find_module(name)

        def features() -> FeatureMap:
            module = kind(image_shape, rngs=nnx.Rngs(0))
            module.eval()
            return module(jnp.zeros((1, *image_shape)))

        try:
            found = jax.eval_shape(features)
        except TypeError as error:
            raise CapsjaxError(
                f"Cannot build {name} as Class(input_shape, *, rngs) and call it on images of "
                f"shape {image_shape}: {' '.join(str(error).split())}"
            ) from error
        shape = getattr(found, "shape", ())
        if len(shape) != 4 or shape[0] != 1 or 0 in shape:
            given = f"shape {shape}" if shape else f"a {type(found).__name__}"
            raise CapsjaxError(
                f"The backbone {name} must return a feature map [batch, height, width, channels], "
                f"but for one image of shape {image_shape} it returns {given}."
            )
        self.module = kind(image_shape, rngs=factory.rngs)
        self.sides, self.out_channels = shape[1:3], shape[3]

    def __call__(self, images: FeatureMap) -> FeatureMap:
        return self.module(images)

    def primary_sides(self, image_shape: tuple[int, int, int]) -> list[int]:
        return list(self.sides)

    def centres(self, image_sides: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        """The map's cells are taken to tile the image."""
        strides = np.divide(image_sides, self.sides)[:, None, None]
        return (strides - 1) / 2, strides
