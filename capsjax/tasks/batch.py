"""Examples, as a step and a user's own code meet them."""

from typing import NamedTuple

from jaxtyping import Array, Real

Targets = Real[Array, "batch *classes"]
"""Integers are classes or, for several labels, rows of 0 and 1. Floats are rows of soft labels."""


class Batch(NamedTuple):
    """Images and their labels. A step takes images as they are stored, and hands on pixels."""

    inputs: Real[Array, "batch height width channels"]
    targets: Targets
