"""Examples, as a step and a user's own code meet them."""

from typing import NamedTuple

from jaxtyping import Array, Real

Targets = Real[Array, "batch ..."]
"""Classes, rows of 0 and 1 or of soft labels, numbers, a user's own arrays, or empty rows."""


class Batch(NamedTuple):
    """Images and their targets. A step takes images as they are stored, and hands on pixels."""

    inputs: Real[Array, "batch height width channels"]
    targets: Targets
