"""The pure training and evaluation steps."""

import functools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, Key, UInt32

from capsjax.config import Config
from capsjax.data import Preprocessing
from capsjax.models import Output
from capsjax.models.blueprint import Blueprint, Weights, weights_of
from capsjax.recipe.objectives import Context
from capsjax.recipe.own_parts import OwnParts
from capsjax.recipe.resolving import Recipe, resolve
from capsjax.tasks.batch import Batch

Metrics = dict[str, Float[Array, ""]]

# Folded into an example's key. They are far from the small numbers that `split` folds in.
_FOR_AUGMENT, _FOR_LOSS = 2**31 - 1, 2**31 - 2


class TrainState(NamedTuple):
    """All that training changes. Random keys follow from `seed` and `step`."""

    seed: UInt32[Array, ""]
    step: Int[Array, ""]
    weights: Weights
    optimizer: Any
    average: Weights = {}  # noqa: RUF012 (of the weights that are averaged, and never changed in place)

    @property
    def scored_weights(self) -> Weights:
        """The weights that are evaluated: the moving averages with `train.ema`, else `weights`."""
        return self.weights | self.average


class Learner:
    """Pure functions that train one network by one recipe, for `jax.jit` or `jax.pmap`."""

    def __init__(
        self,
        config: Config,
        preprocessing: Preprocessing,
        blueprint: Blueprint,
        steps_per_epoch: int,
        *,
        recipe: Recipe | None = None,
    ) -> None:
        self.preprocessing, self.blueprint = preprocessing, blueprint
        self.recipe = recipe or resolve(config, blueprint, steps_per_epoch, OwnParts())

    @functools.cached_property
    def example_form(self) -> jax.ShapeDtypeStruct:
        """The shape and dtype of one input in a batch."""
        form = self.preprocessing.picture_format
        return jax.ShapeDtypeStruct(form.shape, form.dtype)

    def init(self, seed: int | UInt32[Array, ""], given: Weights | None = None) -> TrainState:
        """The state before the first step, with the `given` weights in place of random ones."""
        # Some optimisers, such as the schedule-free ones, keep a copy of the weights they start at.
        weights = self.blueprint.initial_weights(seed) | (given or {})
        optimizer = self.recipe.optimizer.init(
            {name: weights[name] for name in self.recipe.trained}
        )
        average = self.recipe.averaging.init(weights)
        return TrainState(jnp.uint32(seed), jnp.int32(0), weights, optimizer, average)

    def step(
        self, state: TrainState, batch: Batch, axis_name: str | None = None
    ) -> tuple[TrainState, Metrics]:
        """One update. Under `pmap`, pass its `axis_name`; `jit` over a mesh needs none."""
        chex.assert_rank(batch.inputs, {4, 5})
        chex.assert_equal_shape_prefix(batch, 1)
        trained = {name: state.weights[name] for name in self.recipe.trained}
        others = {name: x for name, x in state.weights.items() if name not in trained}
        task, keys = self.recipe.task, _example_keys(state, len(batch.inputs), axis_name)
        augmented = self._pixels  # applied to each accumulated part, to save memory
        if self.recipe.augment is not None:  # it may mix examples, so it gets the whole batch
            key = jax.random.fold_in(keys[0], _FOR_AUGMENT)
            batch = self.recipe.augment(key, self._pixels(batch, keys))
            augmented = lambda batch, keys: batch  # noqa: E731

        def objective(
            trained: Weights, others: Weights, batch: Batch, keys: Key[Array, " batch"]
        ) -> tuple[Array, tuple[Weights, Metrics]]:
            network = self.blueprint.network(trained | others)
            network.train(axis_name=axis_name)
            batch = augmented(batch, keys)
            output = self._forward(network, batch.inputs)
            context = self._context(state.step, jax.random.fold_in(keys[0], _FOR_LOSS), batch)
            values, logged = self.recipe.losses(network, output, batch, context)
            loss = values.mean()
            figures = task.batch_figures(output, batch)
            changed = weights_of(network)
            for name, momentum in self.blueprint.momenta.items():
                changed[name] += _warm_up(state.step, momentum) * (changed[name] - others[name])
                if name.endswith("var"):  # rounding can take a variance below 0
                    changed[name] = jnp.maximum(changed[name], 0)
            metrics = logged | figures | {"loss": loss}
            return loss, ({name: changed[name] for name in others}, metrics)

        def gradients_of(others: Weights, part: Any) -> tuple[Weights, tuple[Weights, Metrics]]:
            gradients, (others, metrics) = jax.grad(objective, has_aux=True)(trained, others, *part)
            return others, (gradients, metrics)

        others, means = _accumulated(gradients_of, others, (batch, keys), self.recipe.accumulate)
        gradients, metrics = means if axis_name is None else jax.lax.pmean(means, axis_name)
        updates, optimizer = self.recipe.optimizer.update(
            gradients, state.optimizer, trained, value=metrics["loss"]
        )
        updated: Any = optax.apply_updates(trained, updates)
        if self.recipe.schedule is not None:
            metrics["learning_rate"] = jnp.asarray(self.recipe.schedule(state.step))
        weights = updated | others
        average = self.recipe.averaging.update(state.average, weights, state.step)
        return TrainState(state.seed, state.step + 1, weights, optimizer, average), metrics

    def losses_and_scores(
        self, weights: Weights, batch: Batch
    ) -> tuple[Float[Array, " batch"], Float[Array, "batch ..."]]:
        """Each example's loss and scores, in evaluation mode."""
        network, batch = self.blueprint.network(weights), self._pixels(batch, None)
        output = self._forward(network, batch.inputs)
        context = self._context(None, jax.random.key(0), batch)
        losses, _ = self.recipe.losses(network, output, batch, context)
        return losses, self.recipe.task.scores(output, batch.inputs)

    def _pixels(self, batch: Batch, keys: Key[Array, " batch"] | None) -> Batch:
        """The batch with pixels from 0 to 1. With `keys`, the config's augmentation is applied."""
        if keys is None:
            return batch._replace(inputs=self.preprocessing.pixels(batch.inputs))
        changes = self.recipe.changes
        return batch._replace(inputs=self.preprocessing.augment(keys, batch.inputs, changes))

    def _forward(self, network: Any, pixels: Array) -> Output:
        return network(self.preprocessing.standardize(pixels))

    def _context(self, step: Array | None, key: Key[Array, ""], batch: Batch) -> Context:
        return Context(step, key, batch)


def _warm_up(step: Int[Array, ""], momentum: float) -> Float[Array, ""]:
    """The extra share of its update to add to a running statistic, early in training.

    This gives the batch the weight 2/(2 + step), until that falls to 1 − momentum. Without it, a
    short run on a small dataset would be evaluated with mostly the initial statistics.
    """
    span = round(2 / (1 - momentum), 6) if momentum < 1 else 0
    return jnp.maximum(span / (2 + step) - 1, 0).astype(jnp.float32)


def _example_keys(state: TrainState, count: int, axis_name: str | None) -> Key[Array, " batch"]:
    """One key for each place in the global batch, however the batch is divided."""
    first = 0 if axis_name is None else jax.lax.axis_index(axis_name) * count
    key = jax.random.fold_in(jax.random.key(~state.seed), state.step)  # `seed` is the weights' key
    return jax.vmap(jax.random.fold_in, (None, 0))(key, first + jnp.arange(count))


def _accumulated(function: Any, carry: Any, examples: Any, parts: int) -> tuple[Any, Any]:
    """Threads `carry` through `function` on each part of the examples, and averages its results."""
    if parts == 1:
        return function(carry, examples)
    # A part takes every `parts`-th example, so it is spread over the devices as the batch is.
    split = jax.tree.map(
        lambda x: x.reshape(len(x) // parts, parts, *x.shape[1:]).swapaxes(0, 1), examples
    )

    def add(both: tuple[Any, Any], part: Any) -> tuple[tuple[Any, Any], None]:
        carry, result = function(both[0], part)
        return (carry, jax.tree.map(lambda total, x: total + x / parts, both[1], result)), None

    _, shapes = jax.eval_shape(function, carry, jax.tree.map(lambda x: x[0], split))
    return jax.lax.scan(add, (carry, optax.tree.zeros_like(shapes)), split)[0]
