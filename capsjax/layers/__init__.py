"""Flax NNX modules. They own weights and call the pure functions.

A routing layer is built as `Layer(in_capsules, in_dim, out_capsules, out_dim, *, rngs, **options)`
and called with `(poses, activations=None, *, mask=None)`. docs/routing.md lists the options.
"""

from capsjax.layers.capsules import ClassCapsules, ConvCapsules
from capsjax.layers.conv import Conv
from capsjax.layers.heinsen import HeinsenRouting
from capsjax.layers.inverted_attention import InvertedAttentionRouting
from capsjax.layers.mixtures import EMRouting, VBRouting
from capsjax.layers.prototype import PrototypeRouting
from capsjax.layers.self_routed import SelfRouting
from capsjax.layers.type_capsules import TypeCapsules
from capsjax.layers.vector import AttentionRouting, DynamicRouting, ModifiedRouting, UniformRouting

__all__ = [
    "AttentionRouting",
    "ClassCapsules",
    "Conv",
    "ConvCapsules",
    "DynamicRouting",
    "EMRouting",
    "HeinsenRouting",
    "InvertedAttentionRouting",
    "ModifiedRouting",
    "PrototypeRouting",
    "SelfRouting",
    "TypeCapsules",
    "UniformRouting",
    "VBRouting",
]
