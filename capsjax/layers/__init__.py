"""Flax NNX modules. They own weights and call the pure functions.

A routing layer is built as `Layer(in_capsules, in_dim, out_capsules, out_dim, *, rngs, **options)`
and called with `(poses, activations=None)`. docs/routing.md lists the options.
"""

from capsjax.layers.capsules import ClassCapsules, ConvCapsules
from capsjax.layers.conv import Conv
from capsjax.layers.vector import DynamicRouting, ModifiedRouting, UniformRouting

__all__ = [
    "ClassCapsules",
    "Conv",
    "ConvCapsules",
    "DynamicRouting",
    "ModifiedRouting",
    "UniformRouting",
]
