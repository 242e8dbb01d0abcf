"""A learner's functions, compiled once for the devices at hand."""

import functools
import zlib
from typing import Any, NamedTuple

import jax
import numpy as np

from capsjax.data import Split
from capsjax.models import Spec
from capsjax.tasks.evaluation import Evaluation
from capsjax.training.devices import Devices
from capsjax.training.step import Batch, Learner, TrainState


class SplitResult(NamedTuple):
    """A held-out split's results and mean loss."""

    evaluation: Evaluation
    loss: float


class CompiledLearner:
    """Compiles from shapes alone, so a step's memory is known before anything is allocated."""

    def __init__(self, learner: Learner, devices: Devices, spec: Spec) -> None:
        self.learner, self.devices, self.spec = learner, devices, spec
        self.state_shapes: TrainState = jax.eval_shape(learner.init, np.uint32(0))
        # It runs once, and optimising its random number generators takes five times as long.
        quickly = {"xla_backend_optimization_level": 1}
        self.init = jax.jit(
            learner.init, out_shardings=devices.replicated, compiler_options=quickly
        )
        self.evaluate = jax.jit(learner.losses_and_scores, out_shardings=devices.replicated)

    @property
    def state_bytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.state_shapes))

    def traced_step(self) -> jax.stages.Traced:
        size = self.learner.config.train.batch_size
        stored = self.learner.preprocessing.picture_format
        targets = self.spec.targets
        batch = (
            jax.ShapeDtypeStruct((size, *stored.shape), stored.dtype),
            jax.ShapeDtypeStruct((size, *targets.shape), targets.dtype),
        )
        step = jax.jit(
            self.learner.step,
            in_shardings=(self.devices.replicated, self.devices.split),
            out_shardings=self.devices.replicated,
            donate_argnums=0,
        )
        return step.trace(self.state_shapes, Batch._make(batch))

    @functools.cached_property
    def step(self) -> jax.stages.Compiled:
        return self.traced_step().lower().compile()

    def step_checksum(self) -> str:
        """Differs between steps that compute different things."""
        return f"{zlib.crc32(self.traced_step().lower().as_text().encode()):08x}"

    def score(self, weights: Any, split: Split, watch: Any = iter) -> SplitResult:
        """Evaluates every example once. `watch` wraps the loop over batches."""
        config = self.learner.config.train
        size, results = config.batch_size // config.accumulate, []
        for start in watch(range(0, len(split), size)):
            # The last batch is filled up with its last example, and cut again below.
            rows = np.minimum(np.arange(start, start + size), len(split) - 1)
            results.append(self.evaluate(weights, self.devices.batch(split, rows)))
            jax.block_until_ready(results[-3:-2])  # keeps the devices busy, and the queue short
        losses, scores = (
            np.concatenate(parts)[: len(split)]
            for parts in zip(*jax.device_get(results), strict=True)
        )
        evaluation = self.learner.recipe.task.evaluate(self.spec.class_names, split.labels, scores)
        return SplitResult(evaluation, float(losses.mean(dtype=np.float64)))
