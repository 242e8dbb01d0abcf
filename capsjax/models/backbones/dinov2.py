"""DINOv2's small vision transformer (Oquab et al. 2023)."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from capsjax.errors import CapsjaxError
from capsjax.models.backbones.base import Backbone, FeatureMap, LayerFactory, Tensors, renamed
from capsjax.models.backbones.vit import EncoderBlock

_DEPTH = 12
_HEAD_WIDTH = 64
_PATCH = 14
_TRAINED_PATCHES = 37  # along a side, for which there are position embeddings
_PATCHES_IN_A_CELL = 4  # along a side, at most

_RENAMES = (
    (r"^embeddings\.cls_token", "class_token"),
    (r"^embeddings\.patch_embeddings\.projection", "embed"),
    (r"^encoder\.layer", "blocks"),
    (r"attention\.output\.dense", "merge"),
    (r"norm1", "attention_norm"),
    (r"norm2", "mlp_norm"),
    (r"mlp\.fc1", "widen"),
    (r"mlp\.fc2", "narrow"),
    (r"^layernorm", "norm"),
    (r"norm\.weight", "norm.scale"),
    (r"\.weight", ".kernel"),
)


class DinoV2(Backbone):
    """A cell of its map is the mean of up to 4x4 patches' tokens, beside the class token.

    Every patch has seen the whole image, so a finer map would only add weights to the class layer.
    """

    default_width = 384
    published_as = "dinov2"

    def __init__(
        self, image_shape: tuple[int, int, int], width: int, factory: LayerFactory
    ) -> None:
        if factory.is_signal:
            raise CapsjaxError("dinov2 reads images. For signals, choose another model.backbone.")
        if min(image_shape[:2]) < _PATCH:
            raise CapsjaxError(
                f"Images of {image_shape[0]}x{image_shape[1]} are too small for dinov2, whose "
                f"patches are {_PATCH}x{_PATCH}. Raise data.image_size."
            )
        if width > _HEAD_WIDTH and width % _HEAD_WIDTH:
            raise CapsjaxError(f"dinov2's model.width must be a multiple of 64, not {width}.")
        self.in_channels = 3 if image_shape[2] == 1 else image_shape[2]
        self.out_channels, self.stride = 2 * width, _PATCH * _PATCHES_IN_A_CELL
        self.embed = factory.linear(_PATCH**2 * self.in_channels, width)
        self.class_token, self.positions = (
            nnx.Param(0.02 * jax.random.normal(factory.rngs.params(), shape, jnp.float32))
            for shape in ((1, 1, width), (_TRAINED_PATCHES, _TRAINED_PATCHES, width))
        )
        heads = max(width // _HEAD_WIDTH, 1)
        self.blocks = nnx.data(
            [EncoderBlock(width, heads, factory, exact_gelu=True) for _ in range(_DEPTH)]
        )
        self.norm = nnx.LayerNorm(width, dtype=factory.dtype, rngs=factory.rngs)

    def __call__(self, images: FeatureMap) -> FeatureMap:
        whole, patches = self.tokens(images)
        down, across = (_cell_means(side).astype(patches.dtype) for side in patches.shape[1:3])
        cells = jnp.einsum("ry,byxc,sx->brsc", down, patches, across)
        return jnp.concatenate([cells, jnp.broadcast_to(whole[:, None, None], cells.shape)], -1)

    def tokens(self, images: FeatureMap) -> tuple[Float[Array, "batch width"], FeatureMap]:
        """The class token and the map of patches. Pixels beyond the last whole patch go unread."""
        batch, rows, columns = images.shape[0], *(side // _PATCH for side in images.shape[1:3])
        images = jnp.broadcast_to(images, (*images.shape[:-1], self.in_channels))
        pixels = images[:, : rows * _PATCH, : columns * _PATCH]
        pixels = pixels.reshape(batch, rows, _PATCH, columns, _PATCH * self.in_channels)
        patches = self.embed(jax.lax.collapse(pixels.swapaxes(2, 3), 3))
        positions = jnp.einsum(
            "ry,yxc,sx->rsc", _bicubic(rows), self.positions[...], _bicubic(columns)
        )
        patches += positions[None].astype(patches.dtype)
        whole = jnp.broadcast_to(self.class_token[...], (batch, 1, patches.shape[-1]))
        tokens = jnp.concatenate([whole.astype(patches.dtype), jax.lax.collapse(patches, 1, 3)], 1)
        for block in self.blocks:
            tokens = block(tokens)
        tokens = self.norm(tokens)
        return tokens[:, 0], tokens[:, 1:].reshape(patches.shape)

    def primary_side(self, image_side: int) -> int:
        return len(_cell_means(image_side // _PATCH))

    def centres(self, image_sides: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        strides = np.array([x // _PATCH * _PATCH / self.primary_side(x) for x in image_sides])
        return (strides[:, None, None] - 1) / 2, strides[:, None, None]

    @classmethod
    def from_published(cls, tensors: Tensors) -> Tensors:
        """From the names of Hugging Face's `Dinov2Model`."""
        ours = {renamed(name, _RENAMES): x.T if x.ndim == 2 else x for name, x in tensors.items()}
        ours.pop("embeddings/mask_token", None)
        first, *others = ours.pop("embeddings/position_embeddings")[0]
        ours["class_token"] = ours["class_token"] + first
        ours["positions"] = np.reshape(others, (_TRAINED_PATCHES, _TRAINED_PATCHES, -1))
        ours["embed/kernel"] = ours["embed/kernel"].transpose(2, 3, 1, 0).reshape(-1, len(first))
        for block in (f"blocks/{place}" for place in range(_DEPTH)):
            # A branch's learned scale goes into its last layer.
            scales = [ours.pop(f"{block}/layer_scale{place}/lambda1") for place in (1, 2)]
            for kind in ("kernel", "bias"):
                parts = (
                    f"{block}/attention/attention/{x}/{kind}" for x in ("query", "key", "value")
                )
                joined = np.concatenate([ours.pop(name) for name in parts], -1)
                ours[f"{block}/queries_keys_values/{kind}"] = joined
                for layer, scale in zip(("merge", "narrow"), scales, strict=True):
                    ours[f"{block}/{layer}/{kind}"] = ours[f"{block}/{layer}/{kind}"] * scale
        return ours


def _cell_means(patches: int) -> Float[np.ndarray, "cells patches"]:
    cells = -(-patches // _PATCHES_IN_A_CELL)
    is_inside = np.arange(patches) * cells // patches == np.arange(cells)[:, None]
    return is_inside / is_inside.sum(1, keepdims=True)


def _bicubic(patches: int) -> Float[np.ndarray, "patches trained"]:
    """PyTorch's resizing, with Keys' kernel at a = −¾. That of `jax.image` has a = −½."""
    places = (np.arange(patches) + 0.5) * _TRAINED_PATCHES / patches - 0.5
    taps = np.floor(places).astype(int)[:, None] + np.arange(-1, 3)
    t = np.abs(places[:, None] - taps)
    weights = np.where(t <= 1, (1.25 * t - 2.25) * t**2 + 1, -0.75 * (t - 1) * (t - 2) ** 2)
    chosen = np.eye(_TRAINED_PATCHES)[taps.clip(0, _TRAINED_PATCHES - 1)]
    return np.einsum("pk,pkt->pt", weights, chosen).astype(np.float32)
