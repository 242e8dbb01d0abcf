"""A shipped segmenter's loss and gradient, on random windows of one channel and two classes."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from capsjax import losses
from capsjax.config import Config, load_config
from capsjax.config.overrides import override
from capsjax.models import Spec
from capsjax.models.blueprint import Blueprint, Weights
from capsjax.recipe.defaults import defaults_of
from capsjax.recipe.own_parts import OwnParts
from capsjax.recipe.resolving import resolve_network
from capsjax.tasks.batch import Batch


def blueprint_of(config: Config, window: tuple[int, ...]) -> Blueprint:
    forms = jax.ShapeDtypeStruct((*window, 1), "float32"), jax.ShapeDtypeStruct(window, "int32")
    spec = Spec(*forms, ("0", "1"), outputs=(*window, 2))
    return resolve_network(config, spec, defaults_of(config), OwnParts())


class Segmenter:
    def __init__(
        self, name: str, window: tuple[int, ...], changes: Mapping[str, Any] | None = None
    ) -> None:
        config = override(load_config(name), changes or {})
        self.blueprint = blueprint_of(config, window)
        self._weights = jax.jit(self.blueprint.initial_weights)(0)
        self.trained = {key: self._weights[key] for key in sorted(self.blueprint.parameter_names)}
        images = np.random.default_rng(0).standard_normal(
            (config.train.batch_size, *window, 1), "f"
        )
        self.batch = Batch(images, (images[..., 0] > 1).astype(np.int32))

    def gradient(self, trained: Weights, batch: Batch) -> tuple[jax.Array, Weights]:
        def loss(trained: Weights) -> jax.Array:
            network = self.blueprint.network(self._weights | trained)
            network.train()
            return losses.dice_cross_entropy(network(batch.inputs).logits, batch.targets).mean()

        return jax.value_and_grad(loss)(trained)
