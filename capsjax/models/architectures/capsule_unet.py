"""A U-Net whose two lowest levels are capsules, for images and volumes."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from capsjax.config.schema import ModelConfig
from capsjax.layers.description import Method
from capsjax.models.architectures.base import Segmenting
from capsjax.models.backbones.base import ConvNorm, LayerFactory
from capsjax.models.capsule_layers import CapsuleLayer
from capsjax.models.heads import Capsules
from capsjax.models.spec import Spec
from capsjax.routing import squash
from capsjax.routing.numerics import widen
from capsjax.routing.windows import repeated

Features = Float[Array, "batch *space channels"]


class _Plain(nnx.Module):
    """A convolution, with batch normalisation."""

    def __init__(self, channels: int, factory: LayerFactory, stride: int = 1) -> None:
        self.conv = ConvNorm(channels, channels, 3, factory, stride=stride)

    def __call__(self, features: Features, seen: list[Capsules]) -> Features:
        return self.conv(nnx.relu(features))


class _Routed(nnx.Module):
    """Reads the channels as capsules, and routes them. Its votes have a convolution's weights."""

    def __init__(
        self, config: ModelConfig, method: Method, axes: int, factory: LayerFactory, stride: int = 1
    ) -> None:
        self.shape = types, dim = config.capsules, config.capsule_dim
        layer = (method, config.layer_options, types, dim, types, dim)
        self.routing = factory.capsules(*layer, window=(3,) * axes, stride=stride, padding=1)
        self.norm = factory.batch_norm(types * dim)

    def __call__(self, features: Features, seen: list[Capsules]) -> Features:
        poses = features.reshape(*features.shape[:-1], *self.shape)
        lengths = Capsules.of_poses(squashed := squash(poses)).activations
        out = self.routing(poses if self.routing.activated else squashed, lengths)
        assert out.poses is not None
        seen.append(Capsules(out.poses, out.activations))
        # Where a method has activations of its own, they reach the next layer through the poses.
        poses = out.poses * out.activations[..., None] if self.routing.activated else out.poses
        return self.norm(jax.lax.collapse(poses, -2))


class CapsuleUNet(Segmenting):
    """Convolutions work at full and half size, and capsules at a quarter and an eighth.

    Without a routing, a convolution with as many weights takes each capsule layer's place.
    """

    default_width = 16
    has_control = True

    def build_levels(
        self, spec: Spec, config: ModelConfig, method: Method | None, factory: LayerFactory
    ) -> None:
        width, self.axes = config.width or self.default_width, len(spec.targets.shape)
        deep = config.capsules * config.capsule_dim

        def low(stride: int = 1) -> _Plain | _Routed:
            if method is None:
                return _Plain(deep, factory, stride)
            return _Routed(config, method, self.axes, factory, stride)

        self.stem = ConvNorm(spec.inputs.shape[-1], width, 3, factory)
        self.to_half = ConvNorm(width, 2 * width, 3, factory, stride=2)
        self.at_half = ConvNorm(2 * width, 2 * width, 3, factory)
        self.primary = ConvNorm(2 * width, deep, 3, factory, stride=2)
        self.low = nnx.data([low(), low(2), low(), low(), low()])
        self.from_quarter = ConvNorm(deep, 2 * width, 1, factory)
        self.half_again = ConvNorm(2 * width, 2 * width, 3, factory)
        self.from_half = ConvNorm(2 * width, width, 1, factory)
        self.full_again = ConvNorm(width, width, 3, factory)
        self.readout = factory.linear(width, len(spec.class_names))
        # Small classes start unlikely, or the first hundreds of steps go to learning that.
        shares = np.clip(spec.statistics.get("shares", np.ones(len(spec.class_names))), 0.01, 1)
        self.readout.bias = nnx.Param(jnp.log(shares.astype(np.float32)))

    def logits(self, images: Features) -> tuple[Features, list[CapsuleLayer]]:
        seen: list[Capsules] = []

        def doubled(features: Features) -> Features:
            return repeated(features, (2,) * self.axes)

        full = nnx.relu(self.stem(images))
        half = nnx.relu(self.at_half(nnx.relu(self.to_half(full))))
        quarter = self.primary(half)
        quarter += self.low[0](quarter, seen)
        eighth = self.low[1](quarter, seen)
        for layer in self.low[2:4]:
            eighth += layer(eighth, seen)
        quarter += doubled(eighth)
        quarter += self.low[4](quarter, seen)
        half = nnx.relu(self.half_again(half + doubled(self.from_quarter(nnx.relu(quarter)))))
        full = nnx.relu(self.full_again(full + doubled(self.from_half(half))))
        layers = [CapsuleLayer(f"hidden {at}", *each) for at, each in enumerate(seen, 1)]
        return widen(self.readout(full)), layers
