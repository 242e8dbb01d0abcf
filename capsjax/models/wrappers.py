"""What goes around any network: a spatial transformer before it, and a mirrored second view."""

import jax.numpy as jnp
from flax import nnx

from capsjax.config.schema import ModelConfig
from capsjax.errors import CapsjaxError
from capsjax.models.backbones.base import FeatureMap, LayerFactory
from capsjax.models.heads import Output
from capsjax.models.spatial_transformer import SpatialTransformer


class Wrapper(nnx.Module):
    """Calls a subclass's `forward` on the views of an image that the config asks for.

    A subclass builds its own layers first, so that a transformer changes none of their weights.
    """

    def __init__(
        self, config: ModelConfig, image_shape: tuple[int, int, int], factory: LayerFactory
    ) -> None:
        self.test_flip = config.test_flip
        self.deterministic = False  # as in Flax's own layers, `eval` sets it
        self.spatial_transformer = (
            SpatialTransformer(image_shape, factory) if config.spatial_transformer else None
        )

    def __call__(self, images: FeatureMap) -> Output:
        """What the network says of standardised images."""
        output = self.forward(self.aligned(images))
        if self.test_flip and self.deterministic:
            return mean_of_views(output, self.forward(self.aligned(jnp.flip(images, 2))))
        return output

    def aligned(self, images: FeatureMap) -> FeatureMap:
        return images if self.spatial_transformer is None else self.spatial_transformer(images)

    def forward(self, images: FeatureMap) -> Output:
        raise NotImplementedError


class Wrapped(Wrapper):
    """Around a user's module, whose weights a `Blueprint` names as if it stood alone."""

    def __init__(
        self,
        network: nnx.Module,
        config: ModelConfig,
        image_shape: tuple[int, int, int],
        factory: LayerFactory,
    ) -> None:
        if config.spatial_transformer and getattr(network, "spatial_transformer", None):
            raise CapsjaxError(
                "Your network has a spatial_transformer already: rename that attribute, or unset "
                "model.spatial_transformer."
            )
        self.wrapped_network = network
        super().__init__(config, image_shape, factory)

    def forward(self, images: FeatureMap) -> Output:
        return self.wrapped_network(images)  # pyright: ignore[reportCallIssue]

    # Flax sets a submodule's attributes, but does not call the methods that a user may override.
    def train(self, **attributes: object) -> None:
        super().train(**attributes)
        self.wrapped_network.train(**attributes)

    def eval(self, **attributes: object) -> None:
        super().eval(**attributes)
        self.wrapped_network.eval(**attributes)


def mean_of_views(output: Output, mirrored: Output) -> Output:
    """The capsules stay those of the image itself."""
    return output._replace(
        scores=(output.scores + mirrored.scores) / 2, logits=(output.logits + mirrored.logits) / 2
    )
