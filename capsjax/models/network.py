"""The whole network."""

import dataclasses

import jax
from flax import nnx
from jax.typing import DTypeLike

from capsjax.config.schema import AUTO, ModelConfig
from capsjax.errors import CapsjaxError, unknown
from capsjax.importing import is_import
from capsjax.layers.methods import METHODS, Method, find_method
from capsjax.models.architectures import find_architecture
from capsjax.models.backbones import BACKBONES
from capsjax.models.backbones.base import FeatureMap, LayerFactory
from capsjax.models.backbones.own import OwnBackbone, find_module
from capsjax.models.decoder import Decoder
from capsjax.models.heads import POOLING, CapsuleHead, Output, PoolingHead
from capsjax.models.pretrained import pretrained_backbone
from capsjax.models.readouts import Readout, last_capsules
from capsjax.models.wrappers import Wrapper


def check_names(config: ModelConfig) -> None:
    """Refuses a mistyped backbone or routing. Callers do this before any slow work."""
    if not is_import(config.backbone) and config.backbone not in (*BACKBONES, AUTO):
        raise unknown("model.backbone", config.backbone, [*BACKBONES, AUTO, "module:Class"])
    if not is_import(config.routing) and config.routing not in (*METHODS, POOLING):
        raise unknown("model.routing", config.routing, [*METHODS, POOLING, "module:Class"])
    if config.architecture:
        find_architecture(config)


def check_model(config: ModelConfig, sides: tuple[int, int] | None) -> None:
    """Refuses all that is wrong with `config` whatever the data, by tracing a stand-in network."""
    check_names(config)
    if config.architecture:
        return
    small = dataclasses.replace(config, depth=min(config.depth, 2))
    # A user's own parts may need the real sizes.
    if is_import(config.backbone):
        find_module(config.backbone)
        small = dataclasses.replace(small, backbone="convnet")
    if not is_import(config.routing):
        height, width = sides or (32, 32)
        nnx.eval_shape(
            lambda: Network(small, (height, width, 1), 2, is_signal=height == 1, rngs=nnx.Rngs(0))
        )


class Network(Wrapper):
    """A backbone, a head and, as options, a spatial transformer and a decoder or readout.

    Args:
        config: the `model` section of a validated config.
        image_shape: height, width and channels.
        classes: how many there are. For any other output, the shape that it has for one image.
        routing: a routing layer's class or name, in place of `config.routing`.
        dtype: what the layers compute in. Weights are float32.
        is_signal: whether kernels and windows have one row, for inputs of height 1.
        most_labels: of one image. Above 1, the classes do not exclude each other.
        rngs: for the initial weights.
    """

    def __init__(
        self,
        config: ModelConfig,
        image_shape: tuple[int, int, int],
        classes: int | tuple[int, ...],
        *,
        routing: Method | str | type | None = None,
        dtype: DTypeLike = "float32",
        is_signal: bool = False,
        most_labels: int = 1,
        rngs: nnx.Rngs,
    ) -> None:
        check_names(config)
        if config.architecture:
            raise CapsjaxError("A Network is a backbone and a head: unset model.architecture.")
        if config.backbone == AUTO:
            config = dataclasses.replace(config, backbone=pretrained_backbone(config.pretrained))
        factory = LayerFactory(jax.numpy.dtype(dtype), config.convolution, rngs, is_signal)
        if kind := BACKBONES.get(config.backbone):
            self.backbone = kind(image_shape, config.width or kind.default_width, factory)
        else:
            self.backbone = OwnBackbone(config.backbone, image_shape, factory)
        self.frozen, self.most_labels = config.freeze_backbone, most_labels
        method = None if config.routing == POOLING else find_method(routing or config.routing)
        outputs = classes if isinstance(classes, tuple) else None
        classes = last_capsules(config, method) if isinstance(classes, tuple) else classes
        if method:
            self.head = CapsuleHead(config, method, self.backbone, image_shape, classes, factory)
        elif config.decoder:
            raise CapsjaxError("model.decoder needs capsule poses, and model.routing is pooling.")
        else:
            self.head = PoolingHead(self.backbone.out_channels, classes, factory)
        sizes = (classes, config.capsule_dim, image_shape)
        self.decoder = Decoder(*sizes, factory, most_labels) if config.decoder else None
        self.readout = None if outputs is None else Readout(outputs, config, method, factory)
        super().__init__(config, image_shape, factory)

    def forward(self, images: FeatureMap) -> Output:
        return self.classify(self.backbone(images))

    def classify(self, features: FeatureMap) -> Output:
        output = self.head(features, exclusive=self.most_labels == 1)
        return output if self.readout is None else self.readout(output)

    def train(self, **attributes: object) -> None:
        """Uses batch statistics from now on, except in a frozen backbone."""
        super().train(**attributes)
        if self.frozen:
            self.backbone.eval()
