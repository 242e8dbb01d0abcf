"""What the published networks share."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from capsjax.config.schema import ModelConfig
from capsjax.errors import CapsjaxError
from capsjax.layers.description import Method
from capsjax.models.backbones.base import FeatureMap, LayerFactory
from capsjax.models.capsule_layers import CapsuleLayer
from capsjax.models.decoder import Decoder
from capsjax.models.heads import Output
from capsjax.models.readouts import Readout, last_capsules
from capsjax.models.spec import Spec
from capsjax.models.wrappers import Wrapper


class Architecture(Wrapper):
    """A whole network. With its keywords bound, it is a `network(spec, rngs)` like a user's own.

    Attributes:
        routing: the one whose steps it is built of, or None if it takes any.
        has_control: whether it takes `model.routing=pooling`.
        least_side: of an image.
        default_width: of its first convolution.
        centres: in pixels, that of the first primary capsule's receptive field, and the stride.
    """

    routing: ClassVar[str | None] = None
    has_control: ClassVar[bool] = False
    least_side: ClassVar[int]
    default_width: ClassVar[int]
    centres: ClassVar[tuple[int, int]] = (0, 2)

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
        self.exclusive, self.method = spec.most_labels == 1, method
        outputs = spec.outputs
        self.readout = None if outputs is None else Readout(outputs, config, method, factory)
        if outputs is not None:
            spec = dataclasses.replace(spec, class_names=("",) * last_capsules(config, method))
        self.build(spec, config, method, factory)
        sizes = (len(spec.class_names), config.capsule_dim, (height, width, channels))
        self.decoder = Decoder(*sizes, factory, spec.most_labels) if config.decoder else None
        super().__init__(config, (height, width, channels), factory)

    def forward(self, images: FeatureMap) -> Output:
        output = self.capsules(images)
        return output if self.readout is None else self.readout(output)

    def capsules(self, images: FeatureMap) -> Output:
        raise NotImplementedError

    def build(self, spec: Spec, config: ModelConfig, method: Method, factory: LayerFactory) -> None:
        raise NotImplementedError


class Segmenting(Architecture):
    """A network that gives each pixel or voxel a class. Its sides are multiples of 8."""

    def __init__(
        self,
        spec: Spec,
        rngs: nnx.Rngs,
        *,
        config: ModelConfig,
        method: Method | None,
        dtype: DTypeLike,
    ) -> None:
        is_volume = len(spec.targets.shape) == 3
        factory = LayerFactory(jnp.dtype(dtype), config.convolution, rngs, is_volume=is_volume)
        self.build_levels(spec, config, method, factory)
        Wrapper.__init__(self, config, spec.inputs.shape, factory)  # pyright: ignore[reportArgumentType]

    def forward(self, images: FeatureMap) -> Output:
        logits, layers = self.logits(images)
        return Output(jax.nn.softmax(logits), logits, capsules=layers)

    def logits(self, images: FeatureMap) -> tuple[FeatureMap, list[CapsuleLayer]]:
        raise NotImplementedError

    def build_levels(
        self, spec: Spec, config: ModelConfig, method: Method | None, factory: LayerFactory
    ) -> None:
        raise NotImplementedError
