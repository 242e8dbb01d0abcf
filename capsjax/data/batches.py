"""Which examples make up each batch."""

from collections.abc import Iterator

import numpy as np

from capsjax.data.images.stacks import Images, ImageStack, Rows
from capsjax.data.labels import Labels, strata


class BatchOrder:
    """The rows of each training batch, as a function of the seed and the step alone.

    Every batch is full: an epoch's last batch wraps round to the epoch's start. If `balanced`, an
    epoch keeps its length but draws every class equally often, repeating the small classes. An
    epoch passes over the examples as many times as it takes to reach `min_steps` steps.
    """

    def __init__(
        self, labels: Labels, batch_size: int, seed: int, balanced: bool = False, min_steps: int = 1
    ) -> None:
        self._labels = strata(np.asarray(labels)) if balanced else labels  # labels may be lazy
        self._batch_size, self._seed, self._balanced = batch_size, seed, balanced
        self.steps_per_epoch = max(-(-len(labels) // batch_size), min_steps)
        self._is_lengthened = self.steps_per_epoch > -(-len(labels) // batch_size)
        self._latest = (-1, np.arange(0))

    def indices(self, step: int) -> Rows:
        """The `batch_size` rows of a step, counted from 0."""
        epoch, position = divmod(int(step), self.steps_per_epoch)
        latest, order = self._latest
        if latest != epoch:
            order = self._order(epoch)
            self._latest = (epoch, order)
        return order[position * self._batch_size : (position + 1) * self._batch_size].copy()

    def _order(self, epoch: int) -> Rows:
        random = np.random.RandomState([self._seed, epoch])  # stable across NumPy versions
        length = self.steps_per_epoch * self._batch_size
        order = random.permutation(len(self._labels))
        if not self._balanced:
            passes = -(-length // len(order)) if self._is_lengthened else 1
            order = np.concatenate([order, *(random.permutation(order) for _ in range(passes - 1))])
            return np.resize(order, length)
        order = order[np.argsort(self._labels[order], kind="stable")]
        _, starts, sizes = np.unique(self._labels[order], return_index=True, return_counts=True)
        turn, slot = np.divmod(np.arange(length), len(sizes))
        classes = random.permutation(len(sizes))[slot]
        return random.permutation(order[starts[classes] + turn % sizes[classes]])


def padded_batches(images: ImageStack, batch_size: int) -> Iterator[tuple[Images, int]]:
    """Yields every image once, in order, as (zero-padded batch, count of real rows)."""
    for start in range(0, len(images), batch_size):
        batch = np.asarray(images[start : start + batch_size])
        count = len(batch)
        if count < batch_size:
            batch = np.pad(batch, [(0, batch_size - count), *[(0, 0)] * (batch.ndim - 1)])
        yield batch, count
