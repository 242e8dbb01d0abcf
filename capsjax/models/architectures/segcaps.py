"""SegCaps (LaLonde and Bagci, 2018), without its decoder."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from capsjax.config.schema import ModelConfig
from capsjax.errors import CapsjaxError
from capsjax.layers.description import Method
from capsjax.layers.type_capsules import TypeCapsules
from capsjax.models.architectures.base import Segmenting
from capsjax.models.backbones.base import LayerFactory
from capsjax.models.capsule_layers import CapsuleLayer
from capsjax.models.spec import Spec

_DOWN, _UP = {"stride": 2}, {"upsample": True}
# Each layer's types, their dimension in widths, its options, and the layer whose types it appends.
LAYERS: tuple[tuple[int, int, dict[str, Any], int | None], ...] = (
    (2, 1, _DOWN | {"iterations": 1}, None),
    (4, 1, {}, None),
    (4, 2, _DOWN, None),
    (8, 2, {}, None),
    (8, 4, _DOWN, None),
    (8, 2, {}, None),
    (8, 2, _UP, 4),
    (4, 2, {}, None),
    (4, 1, _UP, 2),
    (4, 1, {}, None),
    (2, 1, _UP, 0),
)


class SegCaps(Segmenting):
    """The last layer has a capsule for each foreground class, whose length is its score."""

    routing = "dynamic"
    default_width = 16

    def build_levels(
        self, spec: Spec, config: ModelConfig, method: Method | None, factory: LayerFactory
    ) -> None:
        if config.routing_options:
            raise CapsjaxError("model.architecture=segcaps has no routing options: unset them.")
        dim = width = config.width or self.default_width
        common: Any = {"iterations": config.iterations or 3, "axes": len(spec.targets.shape)}
        common |= {"convolution": factory.convolution, "dtype": factory.dtype, "rngs": factory.rngs}
        self.stem = factory.conv(spec.inputs.shape[-1], width, 5, padding=2)
        self.layers = nnx.data([])
        for types, widths, options, _ in LAYERS:
            self.layers.append(TypeCapsules(dim, types, dim := widths * width, **common | options))
        self.readout = TypeCapsules(dim, len(spec.class_names) - 1, width, window=1, **common)

    def logits(self, images: Array) -> tuple[Array, list[CapsuleLayer]]:
        maps, layers = [nnx.relu(self.stem(images))[..., None, :]], []
        for number, (layer, (*_, skip)) in enumerate(zip(self.layers, LAYERS, strict=True), 1):
            poses, lengths, _ = layer(maps[-1])
            layers.append(CapsuleLayer(f"hidden {number}", poses, lengths))
            maps.append(poses if skip is None else jnp.concatenate([poses, maps[skip]], -2))
        lengths = self.readout(maps[-1]).activations
        odds = jnp.log(lengths + 1e-7) - jnp.log(1 - lengths + 1e-7)
        return jnp.concatenate([jnp.zeros_like(odds[..., :1]), odds], -1), layers
