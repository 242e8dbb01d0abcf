"""How examples reach the step: a batch at a time from the host, or from a copy on the devices.

Both feeds give each step the same batch. Enter a feed as a context manager before training.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import jax
import numpy as np

from capsjax.data import BatchOrder, Dataset, Split
from capsjax.data.images.stacks import chunks
from capsjax.tasks.batch import Batch
from capsjax.training import memory
from capsjax.training.compiled import MOST_STEPS_A_CALL, CompiledLearner, SplitResult
from capsjax.training.step import Metrics, TrainState
from capsjax.training.switches import switch

Watch = Callable[[Iterable[int]], Iterable[int]]

_AHEAD = 2  # batches that the host prepares before they are needed
_MOST_BATCHES_SCORED_TOGETHER = 8


class Feed(contextlib.ExitStack):
    """Sends each batch from the host, from a thread that keeps ahead of the steps."""

    most_steps = 1

    def __init__(self, compiled: CompiledLearner, dataset: Dataset, order: BatchOrder) -> None:
        super().__init__()
        self._compiled, self._devices = compiled, compiled.devices
        self._dataset, self._order = dataset, order
        self._coming: dict[int, Future[Batch]] = {}

    def step_memory(self) -> int:
        """Compiles the step, and returns the bytes that it needs."""
        return memory.step_memory(self._compiled.step)

    def train(self, state: TrainState, steps: range) -> tuple[TrainState, Metrics]:
        """Dispatches up to `most_steps` steps. Each metric starts with those steps' values."""
        (step,) = steps
        for ahead in range(step, step + 1 + _AHEAD):
            if ahead not in self._coming:
                self._coming[ahead] = self._thread.submit(self._training_batch, ahead)
        return self._compiled.step(state, self._coming.pop(step).result())

    def score(
        self, weights: Any, split: Split, watch: Watch = iter, validation: SplitResult | None = None
    ) -> SplitResult:
        """Evaluates every example once. `watch` wraps the loop over batches.

        The task makes its choices, such as thresholds, on validation data. Other splits reuse them.
        """
        chosen = validation.chosen if validation else {}
        batches = (
            self._held_out(split, x) for x in watch(range(0, len(split), self._scoring_size))
        )
        return self._compiled.score(
            weights, split, batches, None if split is self._dataset.validation else chosen
        )

    @functools.cached_property
    def _thread(self) -> ThreadPoolExecutor:
        return self.enter_context(ThreadPoolExecutor(1, "capsjax-feed"))

    @functools.cached_property
    def _scoring_size(self) -> int:
        recipe = self._compiled.learner.recipe
        return recipe.batch_size // recipe.accumulate

    def _training_batch(self, step: int) -> Batch:
        return self._devices.batch(self._dataset.train, self._order.indices(step))

    def _held_out(self, split: Split, start: int) -> Batch:
        """The evaluation batch from `start`. The last batch repeats its examples in turn.

        That keeps its statistics, which a user's loss may read, close to those of the examples.
        """
        rows = np.arange(self._scoring_size) % (len(split) - start)
        return self._devices.batch(split, start + rows)


class DeviceFeed(Feed):
    """Keeps every split on the devices, takes many steps a call, and scores in large batches."""

    most_steps = MOST_STEPS_A_CALL

    def __init__(self, compiled: CompiledLearner, dataset: Dataset, order: BatchOrder) -> None:
        super().__init__(compiled, dataset, order)
        self._kept: dict[tuple[Split, int], Batch] = {}
        self._examples: Batch  # set in `__enter__`

    def __enter__(self) -> Self:
        train = self._dataset.train
        # In chunks, since a streamed split may be far larger before it is resized.
        images = np.concatenate([x.reshape(len(x), -1) for x in chunks(train.images)])
        self._examples = Batch(*self._devices.replicate((images, train.labels)))
        return self

    def step_memory(self) -> int:
        return memory.step_memory(self._steps) - _bytes(self._dataset.train)

    def train(self, state: TrainState, steps: range) -> tuple[TrainState, Metrics]:
        rows = np.stack([self._order.indices(step) for step in steps]).astype(np.int32)
        rows = np.pad(rows, [(0, self.most_steps - len(steps)), (0, 0)])
        plan = self._devices.replicate((rows, np.int32(len(steps))))
        return self._steps(state, self._examples, *plan)

    @functools.cached_property
    def _steps(self) -> jax.stages.Compiled:
        return self._compiled.traced_steps(len(self._dataset.train)).lower().compile()

    @functools.cached_property
    def _scoring_size(self) -> int:
        """The evaluation batch size: a few training batches, since evaluation needs less memory."""
        size, splits = super()._scoring_size, _splits(self._dataset)
        spare = memory.device_memory() // 2 - sum(map(_bytes, splits))
        longest = max(map(len, splits[1:]), default=size)
        count = min(spare // self.step_memory(), -(-longest // size), _MOST_BATCHES_SCORED_TOGETHER)
        return size * min(self._devices.gather(max(count, 1)))

    def _held_out(self, split: Split, start: int) -> Batch:
        if (split, start) not in self._kept:
            self._kept[split, start] = super()._held_out(split, start)
        return self._kept[split, start]


def choose_feed(compiled: CompiledLearner, dataset: Dataset, order: BatchOrder) -> Feed:
    """A `DeviceFeed` on an accelerator, if the data leaves room for the step. This may compile.

    A CPU gains nothing from the copy. CAPSJAX_DATA_ON_DEVICE=1 or 0 overrides the platform's
    default.
    """

    def everywhere(holds: bool) -> bool:
        return all(compiled.devices.gather(holds))

    is_wanted = switch("CAPSJAX_DATA_ON_DEVICE", default=jax.default_backend() != "cpu")
    is_wanted &= not any(split.is_lazy for split in _splits(dataset))
    size, available = sum(map(_bytes, _splits(dataset))), memory.device_memory()
    # Each process copies the data through its host's memory, which they may all share.
    on_host = memory.host_memory() / compiled.devices.processes
    if everywhere(is_wanted and size <= min(available, on_host) / 4):
        feed = DeviceFeed(compiled, dataset, order)
        if everywhere(size + feed.step_memory() <= 0.75 * available):
            return feed
    return Feed(compiled, dataset, order)


def _splits(dataset: Dataset) -> list[Split]:
    return [x for x in (dataset.train, dataset.validation, dataset.test) if x is not None]


def _bytes(split: Split) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in (split.images, split.labels))
