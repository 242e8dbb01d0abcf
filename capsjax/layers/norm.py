"""Batch normalisation."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from capsjax.errors import CapsjaxError
from capsjax.fusion import materialized
from capsjax.routing.masks import kept


class BatchNorm(nnx.BatchNorm):
    """Normalises the last axis as PyTorch does, with statistics in float32 or better."""

    def __init__(
        self, features: int, *, affine: bool = True, dtype: DTypeLike | None = None, rngs: nnx.Rngs
    ) -> None:
        super().__init__(
            features,
            momentum=0.9,
            epsilon=1e-5,
            use_scale=affine,
            use_bias=affine,
            dtype=None if dtype is None else jnp.dtype(dtype),
            rngs=rngs,
        )

    def __call__(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, inputs: Float[Array, "*batch features"], *, mask: Bool[Array, "..."] | None = None
    ) -> Float[Array, "*batch features"]:
        """Only what `mask` keeps counts in the statistics. It has the inputs' first axes."""
        wide = jnp.promote_types(inputs.dtype, jnp.float32)
        x = inputs.astype(wide)
        if self.use_running_average:
            mean, variance = self.mean[...], self.var[...]
        else:
            x = materialized(x)
            mean, variance = self._measure(x, mask)
        # As one scale and one shift, the gradient is two sums and a single pass over x.
        scale = jax.lax.rsqrt(variance + self.epsilon)
        scale = scale if self.scale is None else scale * self.scale[...]
        shift = -mean * scale if self.bias is None else self.bias[...] - mean * scale
        scale, shift = materialized(scale), materialized(shift)
        out = x * jnp.broadcast_to(scale, x.shape) + jnp.broadcast_to(shift, x.shape)
        return out.astype(self.dtype or (inputs.dtype if self.scale is None else wide))

    def _measure(self, x: Array, mask: Array | None) -> tuple[Array, Array]:
        """The batch's mean and variance. The running variance is fed the unbiased estimate."""
        axes, count = tuple(range(x.ndim - 1)), math.prod(x.shape[:-1])
        if count == 1 and self.axis_name is None:  # the result would be 0 for every input
            raise CapsjaxError(
                "In training, batch normalisation needs several values for each channel, and got "
                "one. Use a larger batch, or put the network in evaluation mode."
            )
        if mask is not None:
            x, count = kept(x, mask), mask.sum() * math.prod(x.shape[mask.ndim : -1])
        # Otherwise the gradient of each sum is computed anew for every pixel.
        sums = tuple(materialized(powers.sum(axes)) for powers in (x, x * x))
        if self.axis_name is not None:
            sums, count = jax.lax.psum((sums, count), self.axis_name)
        mean, square = (total / jnp.maximum(count, 1) for total in sums)
        variance = jnp.maximum(square - mean**2, 0)
        unbiased = variance * (count / jnp.maximum(count - 1, 1))
        for running, value in (self.mean, mean), (self.var, unbiased):
            updated = self.momentum * running[...] + (1 - self.momentum) * value
            updated = jnp.where(count > 0, updated, running[...])
            running[...] = jax.lax.stop_gradient(updated).astype(running[...].dtype)
        return mean, variance
