"""Brings batches to the devices ahead of the step that needs them."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor

from capsjax.training.step import Batch

_AHEAD = 2


def prefetched(batch_at: Callable[[int], Batch], steps: range) -> Generator[Batch, None, None]:
    """Yields `batch_at(step)` for each step, computed in a thread."""
    with ThreadPoolExecutor(1, "capsjax-feed") as thread:
        coming = deque()
        for step in steps:
            coming.append(thread.submit(batch_at, step))
            if len(coming) > _AHEAD:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
