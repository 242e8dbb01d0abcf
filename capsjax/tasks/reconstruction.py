"""Reconstructing each image from its capsules, which needs no labels."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from capsjax.config.schema import RECONSTRUCTION
from capsjax.models import Output, Spec
from capsjax.tasks.base import BaseTask
from capsjax.tasks.batch import Batch


class Reconstruction(BaseTask):
    """The network's `scores` are a reconstruction of its input pixels, after any augmentation."""

    kind = RECONSTRUCTION
    goals: Mapping[str, int] = {"mse": -1, "psnr": 1}
    targets_survive_moves = True
    result = "errors"

    def output_shape(self, spec: Spec) -> tuple[int, ...]:
        return spec.inputs.shape

    def loss_targets(self, batch: Batch) -> Float[Array, "batch height width channels"]:
        return batch.inputs

    def scores(self, output: Output, pixels: Array) -> Float[Array, " batch"]:
        """Each image's mean squared error, which is large for an unfamiliar one."""
        return jnp.square(output.scores - pixels).mean((1, 2, 3))

    def further_results(self, output: Output) -> dict[str, Array]:
        return {"reconstructions": output.scores}

    def metrics(
        self, labels: Any, predictions: Any, scores: Float[np.ndarray, " images"]
    ) -> Mapping[str, float]:
        """The mean squared error of pixels from 0 to 1, and PSNR = −10 log₁₀ of it, in decibels."""
        error = scores.mean(dtype=float)
        return {"mse": error, "psnr": -10 * np.log10(error) if error else np.nan}
