"""MobileNetV3-Large (Howard et al. 2019, Table 1), a baseline in the ProtoCaps paper."""

from flax import nnx

from capsjax.models.backbones.base import Backbone, ConvNorm, FeatureMap, LayerFactory

_PUBLISHED_WIDTH = 16
# Kernel size, expanded channels, output channels, squeeze-and-excite, hard swish, stride.
_BLOCKS = (
    (3, 16, 16, False, False, 1),
    (3, 64, 24, False, False, 2),
    (3, 72, 24, False, False, 1),
    (5, 72, 40, True, False, 2),
    (5, 120, 40, True, False, 1),
    (5, 120, 40, True, False, 1),
    (3, 240, 80, False, True, 2),
    (3, 200, 80, False, True, 1),
    (3, 184, 80, False, True, 1),
    (3, 184, 80, False, True, 1),
    (3, 480, 112, True, True, 1),
    (3, 672, 112, True, True, 1),
    (5, 672, 160, True, True, 2),
    (5, 960, 160, True, True, 1),
    (5, 960, 160, True, True, 1),
)


def _in_eights(channels: float) -> int:
    """Rounds to a multiple of 8, and loses at most a tenth."""
    rounded = max(8, int(channels + 4) // 8 * 8)
    return rounded + 8 if rounded < 0.9 * channels else rounded


class SqueezeExcite(nnx.Module):
    """Scales each channel by a gate on the whole map's mean."""

    def __init__(self, channels: int, factory: LayerFactory) -> None:
        self.squeeze = factory.linear(channels, _in_eights(channels / 4))
        self.excite = factory.linear(_in_eights(channels / 4), channels)

    def __call__(self, features: FeatureMap) -> FeatureMap:
        summary = nnx.relu(self.squeeze(features.mean((1, 2), keepdims=True)))
        return features * nnx.hard_sigmoid(self.excite(summary))


class Bottleneck(nnx.Module):
    """Widens, filters each channel on its own, and narrows again."""

    def __init__(
        self,
        in_channels: int,
        row: tuple[int, int, int, bool, bool, int],
        scale: float,
        factory: LayerFactory,
    ) -> None:
        kernel_size, expanded, out_channels, excites, self.swishes, stride = row
        expanded, self.out_channels = _in_eights(expanded * scale), _in_eights(out_channels * scale)
        self.expand = (
            ConvNorm(in_channels, expanded, 1, factory) if expanded != in_channels else None
        )
        self.filter = ConvNorm(
            expanded, expanded, kernel_size, factory, stride=stride, groups=expanded
        )
        self.gate = SqueezeExcite(expanded, factory) if excites else None
        self.project = ConvNorm(expanded, self.out_channels, 1, factory)
        self.has_shortcut = stride == 1 and in_channels == self.out_channels

    def __call__(self, features: FeatureMap) -> FeatureMap:
        activation = nnx.hard_swish if self.swishes else nnx.relu
        hidden = features if self.expand is None else activation(self.expand(features))
        hidden = activation(self.filter(hidden))
        hidden = self.project(hidden if self.gate is None else self.gate(hidden))
        return hidden + features if self.has_shortcut else hidden


class MobileNetV3(Backbone):
    """The network up to its pooling. `width` is the stem's, and scales every layer."""

    default_width = _PUBLISHED_WIDTH

    def __init__(
        self, image_shape: tuple[int, int, int], width: int, factory: LayerFactory
    ) -> None:
        channels = _in_eights(width)
        self.stem = ConvNorm(image_shape[2], channels, 3, factory, stride=2)
        self.blocks = nnx.data([])
        for row in _BLOCKS:
            self.blocks.append(Bottleneck(channels, row, width / _PUBLISHED_WIDTH, factory))
            channels = self.blocks[-1].out_channels
        self.out_channels, self.stride = 6 * channels, 32
        self.last = ConvNorm(channels, self.out_channels, 1, factory)

    def __call__(self, images: FeatureMap) -> FeatureMap:
        features = nnx.hard_swish(self.stem(images))
        for block in self.blocks:
            features = block(features)
        return nnx.hard_swish(self.last(features))
