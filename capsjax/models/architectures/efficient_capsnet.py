"""Efficient-CapsNet (Mazzia, Salvetti and Chiaberge, 2021)."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from capsjax.config.schema import ModelConfig
from capsjax.errors import CapsjaxError
from capsjax.layers import ClassCapsules
from capsjax.layers.description import Method
from capsjax.models.architectures.base import Architecture
from capsjax.models.backbones.base import LayerFactory
from capsjax.models.heads import Capsules, Output, class_scores, stack_output
from capsjax.models.spec import Spec
from capsjax.routing import exp_squash

_CONVOLUTIONS = ((5, 1, 1), (3, 2, 1), (3, 2, 1), (3, 4, 2))  # size, multiple of the width, stride


class EfficientCapsNet(Architecture):
    """Four convolutions, a depthwise one over their whole map, and one layer of routing."""

    least_side = 11
    default_width = 32

    def build(self, spec: Spec, config: ModelConfig, method: Method, factory: LayerFactory) -> None:
        *sides, channels = spec.inputs.shape
        self.convs, self.norms = nnx.data([]), nnx.data([])
        for size, multiple, stride in _CONVOLUTIONS:
            wider = multiple * (config.width or self.default_width)
            self.convs.append(factory.conv(channels, wider, size, stride=stride))
            self.norms.append(factory.batch_norm(wider))
            sides, channels = [(side - size) // stride + 1 for side in sides], wider
        if channels % config.capsules:
            raise CapsjaxError(
                f"model.capsules ({config.capsules}) must divide Efficient-CapsNet's {channels} "
                "channels, which are four times model.width."
            )
        initial = nnx.initializers.lecun_normal(in_axis=(0, 1), out_axis=2)
        self.depthwise = nnx.Param(initial(factory.rngs.params(), (*sides, channels)))
        self.depthwise_bias = nnx.Param(jnp.zeros(channels))
        self.classes = ClassCapsules(
            method,
            (1, 1, config.capsules),
            channels // config.capsules,
            len(spec.class_names),
            config.capsule_dim,
            options=config.layer_options,
            needs_poses=config.decoder,
            dtype=factory.dtype,
            rngs=factory.rngs,
        )

    def capsules(self, images: Float[Array, "batch height width channels"]) -> Output:
        features = images
        for conv, norm in zip(self.convs, self.norms, strict=True):
            features = norm(nnx.relu(conv(features)))
        channels = (features * self.depthwise[None]).sum((1, 2)) + self.depthwise_bias[None]
        poses = exp_squash(channels.reshape(images.shape[0], *self.classes.in_shape))
        primary = Capsules.of_poses(poses)
        out = self.classes(*primary)
        return stack_output(class_scores(out, exclusive=self.exclusive), primary, [out])
