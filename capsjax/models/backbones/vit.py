"""The small vision transformer (Dosovitskiy et al. 2021), a baseline in the ProtoCaps paper."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from capsjax.errors import CapsjaxError
from capsjax.models.backbones.base import Backbone, FeatureMap, LayerFactory

_DEPTH = 12
_HEADS = 6
_PATCHES_PER_SIDE = 8

Tokens = Float[Array, "batch tokens width"]


class EncoderBlock(nnx.Module):
    """Self-attention, then a two-layer perceptron, each on normalised inputs."""

    def __init__(
        self, width: int, heads: int, factory: LayerFactory, *, exact_gelu: bool = False
    ) -> None:
        self.heads, self.exact_gelu = heads, exact_gelu
        self.attention_norm = nnx.LayerNorm(width, dtype=factory.dtype, rngs=factory.rngs)
        self.queries_keys_values = factory.linear(width, 3 * width)
        self.merge = factory.linear(width, width)
        self.mlp_norm = nnx.LayerNorm(width, dtype=factory.dtype, rngs=factory.rngs)
        self.widen = factory.linear(width, 4 * width)
        self.narrow = factory.linear(4 * width, width)

    def __call__(self, tokens: Tokens) -> Tokens:
        heads = self.queries_keys_values(self.attention_norm(tokens))
        heads = heads.reshape(*tokens.shape[:2], 3 * self.heads, -1)
        queries, keys, values = jnp.split(heads, 3, axis=2)
        attended = jax.nn.dot_product_attention(queries, keys, values)
        tokens += self.merge(attended.reshape(tokens.shape))
        hidden = nnx.gelu(self.widen(self.mlp_norm(tokens)), approximate=not self.exact_gelu)
        return tokens + self.narrow(hidden)


class VisionTransformer(Backbone):
    """ViT-S with no class token, on patches an eighth of the image's longer side."""

    default_width = 384

    def __init__(
        self, image_shape: tuple[int, int, int], width: int, factory: LayerFactory
    ) -> None:
        if width % _HEADS:
            raise CapsjaxError(f"model.width ({width}) must divide among vit_s's {_HEADS} heads.")
        self.out_channels, self.stride = width, -(-max(image_shape[:2]) // _PATCHES_PER_SIDE)
        grid = self.primary_sides(image_shape)
        self.embed = factory.conv(image_shape[2], width, self.stride, stride=self.stride)
        self.positions = nnx.Param(
            0.02 * jax.random.normal(factory.rngs.params(), (1, *grid, width), jnp.float32)
        )
        self.blocks = nnx.data([EncoderBlock(width, _HEADS, factory) for _ in range(_DEPTH)])
        self.norm = nnx.LayerNorm(width, dtype=factory.dtype, rngs=factory.rngs)

    def __call__(self, images: FeatureMap) -> FeatureMap:
        sides = zip(images.shape[1:3], self.embed.kernel.shape, strict=False)
        to_whole_patches = [(0, -side % patch) for side, patch in sides]
        patches = self.embed(jnp.pad(images, [(0, 0), *to_whole_patches, (0, 0)]))
        patches += self.positions[...].astype(patches.dtype)
        tokens = patches.reshape(patches.shape[0], -1, self.out_channels)
        for block in self.blocks:
            tokens = block(tokens)
        return self.norm(tokens).reshape(patches.shape)

    def centres(self, image_sides: tuple[int, int]) -> tuple[float, int]:
        return (self.stride - 1) / 2, self.stride
