"""Keeps other libraries from changing the caller's root logger and random state."""

import contextlib
import logging
import random
from collections.abc import Iterator


@contextlib.contextmanager
def keeping_global_state() -> Iterator[None]:
    """For importing and calling JAX, Flax, Orbax and TFDS.

    The last two log through absl, which configures the root logger unless that has a handler.
    TFDS draws from `random`, as Flax does on import, and importing JAX draws from `numpy.random`.
    """
    import numpy as np  # not at the top, which `capsjax --help` would wait for

    handler = logging.NullHandler()
    state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        random.setstate(state)
        np.random.set_state(numpy_state)
