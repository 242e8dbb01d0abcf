"""A learner's functions, compiled once for the devices at hand."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from capsjax.data import Split
from capsjax.models import Spec
from capsjax.models.blueprint import Weights
from capsjax.tasks.batch import Batch
from capsjax.tasks.evaluation import Evaluation, Figures
from capsjax.training.devices import Devices
from capsjax.training.step import Learner, Metrics, TrainState

MOST_STEPS_A_CALL = 64


class SplitResult(NamedTuple):
    """A held-out split's metrics and mean loss, and the task's choices, such as thresholds."""

    evaluation: Evaluation | Figures
    loss: float
    chosen: dict[str, Any]
    scores: Float[np.ndarray, "images ..."]


class CompiledLearner:
    """Compiles from shapes alone, so a step's memory is known before anything is allocated."""

    def __init__(self, learner: Learner, devices: Devices, spec: Spec) -> None:
        self.learner, self.devices, self.spec = learner, devices, spec
        self.state_shapes: TrainState = jax.eval_shape(learner.init, np.uint32(0))
        self.evaluate = jax.jit(learner.losses_and_scores, out_shardings=devices.replicated)

    def init(self, seed: np.uint32, given: Weights | None = None) -> TrainState:
        """The first state, with the `given` weights in place of random ones."""
        # It runs once, and optimising its random number generators takes five times as long.
        quickly = {"xla_backend_optimization_level": 1}
        init = jax.jit(
            self.learner.init, out_shardings=self.devices.replicated, compiler_options=quickly
        )
        return init(seed, self.devices.replicate(given))

    @property
    def state_bytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.state_shapes))

    def traced_step(self) -> jax.stages.Traced:
        step = jax.jit(
            self.learner.step,
            in_shardings=(self.devices.replicated, self.devices.split),
            out_shardings=self.devices.replicated,
            donate_argnums=0,
        )
        batch = Batch._make(self._shapes(self.learner.recipe.batch_size))
        return step.trace(self.state_shapes, batch)

    def traced_steps(self, examples: int) -> jax.stages.Traced:
        """Traces `_steps` for a training set of `examples` images, copied to every device."""
        images, labels = self._shapes(examples)
        flat = images.update(shape=(examples, math.prod(images.shape[1:])))
        plan = (MOST_STEPS_A_CALL, self.learner.recipe.batch_size), ()
        everywhere = self.devices.replicated
        steps = jax.jit(
            self._steps, in_shardings=everywhere, out_shardings=everywhere, donate_argnums=0
        )
        rows, count = (jax.ShapeDtypeStruct(shape, np.int32) for shape in plan)
        return steps.trace(self.state_shapes, Batch._make((flat, labels)), rows, count)

    @functools.cached_property
    def step(self) -> jax.stages.Compiled:
        return self.traced_step().lower().compile()

    def programs(self) -> Iterator[jax.stages.Traced]:
        """Everything that a run computes, traced in a form that is independent of the devices."""
        learner = self.learner
        batch = Batch._make(self._shapes(learner.recipe.batch_size))
        yield jax.jit(learner.init).trace(np.uint32(0))
        yield jax.jit(learner.step).trace(self.state_shapes, batch)
        yield jax.jit(learner.losses_and_scores).trace(self.state_shapes.weights, batch)
        # a frozen backbone, run outside the step
        if backbone := getattr(learner, "backbone", None):
            pixels = jax.ShapeDtypeStruct((1, *self.spec.inputs.shape), jnp.float32)
            yield jax.jit(backbone).trace(self.state_shapes.weights, pixels)

    def score(
        self, weights: Any, split: Split, batches: Iterable[Batch], chosen: dict[str, Any] | None
    ) -> SplitResult:
        """Evaluates `batches`, which hold the split's examples in order, followed by padding.

        Without `chosen`, the task makes its choices on this split.
        """
        results = []
        for batch in batches:
            results.append(self.evaluate(weights, batch))
            jax.block_until_ready(results[-3:-2])  # keeps the devices busy, and the queue short
        losses, scores = (
            np.concatenate(parts)[: len(split)]
            for parts in zip(*jax.device_get(results), strict=True)
        )
        task, labels = self.learner.recipe.task, split.labels[:]
        chosen = task.choose_on_validation(labels, scores) if chosen is None else chosen
        evaluation = task.with_choices(chosen).evaluate(self.spec.class_names, labels, scores)
        return SplitResult(evaluation, float(losses.mean(dtype=np.float64)), chosen, scores)

    def _shapes(self, examples: int) -> list[jax.ShapeDtypeStruct]:
        forms = self.learner.example_form, self.spec.targets
        return [jax.ShapeDtypeStruct((examples, *form.shape), form.dtype) for form in forms]

    def _steps(
        self,
        state: TrainState,
        examples: Batch,
        rows: Int[Array, "steps batch"],
        count: Int[Array, ""],
    ) -> tuple[TrainState, Metrics]:
        """One step on each of the first `count` batches of `rows`. One program serves any count."""
        shape = self.learner.example_form.shape

        @jax.jit  # so that it is traced once
        def step(state: TrainState, rows: Array) -> tuple[TrainState, Metrics]:
            rows = jax.lax.with_sharding_constraint(rows, self.devices.split)
            images, labels = (x[rows] for x in examples)
            return self.learner.step(state, Batch(images.reshape(-1, *shape), labels))

        def advance(index: Array, carry: tuple[TrainState, Metrics]) -> tuple[TrainState, Metrics]:
            state, metrics = step(carry[0], rows[index])
            return state, {name: x.at[index].set(metrics[name]) for name, x in carry[1].items()}

        _, metrics = step.eval_shape(state, rows[0])
        blank = {name: jnp.zeros(len(rows), x.dtype) for name, x in metrics.items()}
        return jax.lax.fori_loop(0, count, advance, (state, blank))
