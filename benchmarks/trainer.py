"""capsjax's compiled step, as a training run makes it, with a state and a batch."""

import dataclasses
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from capsjax.config import Config, load_config
from capsjax.config.overrides import override
from capsjax.config.schema import AugmentConfig
from capsjax.data import Preprocessing
from capsjax.data.images.formats import PictureFormat
from capsjax.models import Network
from capsjax.models.blueprint import Blueprint
from capsjax.runs.record import Record
from capsjax.training import Batch, Learner
from capsjax.training.compiled import MOST_STEPS_A_CALL, CompiledLearner
from capsjax.training.devices import Devices

Changes = tuple[tuple[str, Any], ...]


class Case(NamedTuple):
    """A shipped config with some keys changed, and what it is compared with."""

    config: str
    shape: tuple[int, int, int]
    classes: int
    against: tuple[str, ...] = ()
    changes: Changes = ()

    def changed(self, *changes: tuple[str, Any]) -> "Case":
        return self._replace(changes=self.changes + changes)

    def settings(self) -> Config:
        return override(load_config(self.config), dict(self.changes))


class Trainer:
    """Steps on one batch of random images, which are augmented only if `augments`."""

    def __init__(self, case: Case, *, augments: bool = False) -> None:
        config = case.settings()
        data = (
            config.data if augments else dataclasses.replace(config.data, augment=AugmentConfig())
        )
        self.config = config = dataclasses.replace(config, data=data)
        moments = ((0.5,) * case.shape[2], (0.25,) * case.shape[2])
        picture_format = PictureFormat(*case.shape)
        rule = data.normalize or "per_image"
        self.preprocessing = Preprocessing(picture_format, data.crop_size, rule, *moments)
        shape = self.preprocessing.network_shape
        build = partial(Network, config.model, shape, case.classes, dtype=config.train.dtype)
        blueprint, devices = Blueprint(lambda rngs: build(rngs=rngs)), Devices()
        spec = Record(config, ("",) * case.classes, self.preprocessing, "").spec
        learner = Learner(config, self.preprocessing, blueprint, 1000)
        self.compiled = CompiledLearner(learner, devices, spec)
        self.state = self.compiled.init(np.uint32(0))
        self.first_weights = jax.tree.map(np.array, self.state.weights)
        rng, size = np.random.default_rng(0), config.train.batch_size
        images = rng.integers(0, 256, (size, *case.shape), np.uint8)
        labels = rng.integers(0, case.classes, size, np.int32)
        self.batch = jax.device_put(Batch(images, labels), devices.split)

    def __call__(self) -> jax.Array:
        """Starts a step. The loss that it returns is ready once the whole step is."""
        self.state, metrics = self.program(self.state, self.batch)
        return metrics["loss"]

    @property
    def program(self) -> jax.stages.Compiled:
        return self.compiled.step

    def flops(self) -> float | None:
        """XLA counts a loop's body once, so a routing that works in loops gets no count."""
        if self.config.model.routing == "dynamic":
            return None
        return (self.compiled.traced_step().lower().cost_analysis() or {}).get("flops")


class DeviceTrainer(Trainer):
    """Takes many steps a call and gathers each batch on the device, as a run on a GPU does."""

    def __call__(self) -> jax.Array:
        return self.stretch(1)[0]

    @cached_property
    def program(self) -> jax.stages.Compiled:
        return self.compiled.traced_steps(len(self.batch.inputs)).lower().compile()

    def stretch(self, count: int) -> jax.Array:
        """Starts `count` steps in one call. The result begins with their losses."""
        self.state, metrics = self.program(self.state, *self._feed, np.int32(count))
        return metrics["loss"]

    @cached_property
    def _feed(self) -> tuple[Batch, jax.Array]:
        images, labels = jax.device_get(self.batch)
        rows = np.tile(np.arange(len(images), dtype=np.int32), (MOST_STEPS_A_CALL, 1))
        examples = Batch(images.reshape(len(images), -1), labels)
        return self.compiled.devices.replicate((examples, rows))
