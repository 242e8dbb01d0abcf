"""A batch of examples, as the training step and a user's own code see it."""

from typing import NamedTuple

from jaxtyping import Array, Real

Targets = Real[Array, "batch ..."]
"""Class indices, multi-hot or soft labels, numbers, a user's own arrays, or empty rows."""


class Batch(NamedTuple):
    """Images and their targets. A step takes stored images, and passes on pixels from 0 to 1."""

    inputs: Real[Array, "batch height width channels"]
    targets: Targets
