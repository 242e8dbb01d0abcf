"""Batch normalisation."""

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike


class BatchNorm(nnx.BatchNorm):
    """Normalises the last axis, with PyTorch's momentum and statistics in float32 or better."""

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
