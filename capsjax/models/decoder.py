"""The reconstruction decoder of Sabour et al. (2017, Figure 2)."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Real

from capsjax.losses import is_soft
from capsjax.models.backbones.base import LayerFactory
from capsjax.models.heads import Output

# Added to the sigmoid's slope. Dim images otherwise saturate every pixel, which then stays black.
_LEAST_SLOPE = 0.01


class Decoder(nnx.Module):
    """Three dense layers that draw the image from one class capsule's pose."""

    def __init__(
        self,
        classes: int,
        pose_dim: int,
        image_shape: tuple[int, int, int],
        factory: LayerFactory,
        most_labels: int = 1,
    ) -> None:
        self.first = factory.linear(classes * pose_dim, 512)
        self.second = factory.linear(512, 1024)
        self.pixels = factory.linear(1024, math.prod(image_shape))
        self.image_shape, self.most_labels = image_shape, most_labels

    def __call__(
        self, poses: Float[Array, "batch classes dim"], chosen: Real[Array, "batch *soft"]
    ) -> Float[Array, "batch height width channels"]:
        """Returns pixels from 0 to 1. Every pose but the `chosen` class's is masked.

        Soft labels keep their share of each pose.
        """
        shares = (
            chosen
            if chosen.ndim == 2
            else jax.nn.one_hot(chosen, poses.shape[1], dtype=poses.dtype)
        )
        kept = poses * shares.astype(poses.dtype)[..., None]
        hidden = nnx.relu(self.first(kept.reshape(poses.shape[0], -1)))
        logits = self.pixels(nnx.relu(self.second(hidden))).astype(jnp.float32)
        pixels = nnx.sigmoid(logits) + _LEAST_SLOPE * (logits - jax.lax.stop_gradient(logits))
        return pixels.reshape(poses.shape[0], *self.image_shape)

    def draw(
        self, output: Output, labels: Real[Array, "batch *classes"]
    ) -> Float[Array, "batch height width channels"]:
        """The whole image. Each of several labels is drawn alone, and the drawings are overlaid."""
        assert output.poses is not None
        if labels.ndim == 1 or (is_soft(labels) and self.most_labels == 1):
            return self(output.poses, labels)
        count = labels.shape[1] if is_soft(labels) else self.most_labels  # a mixture has more
        _, chosen = jax.lax.top_k(2 * labels + output.scores, count)
        parts = self(jnp.repeat(output.poses, count, axis=0), chosen.ravel())
        is_shown = jnp.take_along_axis(labels, chosen, axis=1)[:, :, None, None, None]
        # A soft form of the clipped sum, which keeps a gradient where drawings overlap.
        return 1 - jnp.prod(1 - is_shown * parts.reshape(*chosen.shape, *self.image_shape), axis=1)
