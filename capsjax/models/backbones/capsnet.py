"""The two 9x9 convolutions of Sabour et al. (2017), which Hollósi et al. keep."""

from flax import nnx

from capsjax.errors import CapsjaxError
from capsjax.layers.conv import Conv
from capsjax.models.backbones.base import Backbone, FeatureMap, LayerFactory

_KERNEL_SIZE = 9
_SMALLEST_SIDE = 2 * _KERNEL_SIZE - 1
_KERNEL_INIT = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # ±1/√(inputs)


class CapsNetStem(Backbone):
    """One unpadded convolution. The primary capsules are a second one, with stride 2."""

    default_width = 256
    primary_dim = 8

    def __init__(
        self, image_shape: tuple[int, int, int], width: int, factory: LayerFactory
    ) -> None:
        if (image_shape[1] if factory.is_signal else min(image_shape[:2])) < _SMALLEST_SIDE:
            raise CapsjaxError(
                f"Images of {image_shape[0]}x{image_shape[1]} are too small for the capsnet "
                f"backbone, whose minimum is {_SMALLEST_SIDE}x{_SMALLEST_SIDE}. "
                "Raise data.image_size, or use model.backbone=convnet."
            )
        self.conv = factory.conv(image_shape[2], width, _KERNEL_SIZE, kernel_init=_KERNEL_INIT)
        self.out_channels = width

    def __call__(self, images: FeatureMap) -> FeatureMap:
        return nnx.relu(self.conv(images))

    def primary_conv(self, channels: int, factory: LayerFactory) -> Conv:
        return factory.conv(
            self.out_channels, channels, _KERNEL_SIZE, stride=2, kernel_init=_KERNEL_INIT
        )

    def primary_side(self, image_side: int) -> int:
        return max(image_side - _SMALLEST_SIDE, 0) // 2 + 1  # a signal's height stays 1

    def centres(self, image_sides: tuple[int, int]) -> tuple[int, int]:
        return _SMALLEST_SIDE // 2, 2
