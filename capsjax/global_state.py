"""Keeps other libraries from changing the caller's root logger and random state."""

import contextlib
import logging
import random
from collections.abc import Iterator


@contextlib.contextmanager
def keeping_root_logger() -> Iterator[None]:
    """Orbax and TFDS log through absl, which configures the root logger unless it has a handler."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


@contextlib.contextmanager
def keeping_global_state() -> Iterator[None]:
    """Keeps the root logger and the random state, which TFDS, and importing JAX and Flax, change.

    Only for work that is done once, since it also rewinds what other threads draw meanwhile.
    """
    import numpy as np  # imported late, to keep `capsjax --help` fast

    state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    try:
        with keeping_root_logger():
            yield
    finally:
        random.setstate(state)
        np.random.set_state(numpy_state)
