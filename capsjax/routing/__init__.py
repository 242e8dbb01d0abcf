"""Routing between capsules, as pure functions that need only JAX.

Each takes poses `[..., inputs, in_dim]` and weights, then keyword-only `activations`, `mask`
and options, and returns a `RoutingOutput`. A method's file has its equations, and `fast/` has
their tuned forms. docs/routing.md compares the methods.
"""

from capsjax.routing.attention import AttentionWeights, attention_routing, init_attention_weights
from capsjax.routing.contract import RoutingOutput
from capsjax.routing.dynamic import dynamic_routing
from capsjax.routing.em import em_routing
from capsjax.routing.heinsen import heinsen_routing, init_heinsen_weights
from capsjax.routing.inverted_attention import (
    InvertedAttentionWeights,
    init_inverted_attention_weights,
    inverted_attention_routing,
)
from capsjax.routing.mixtures import MixtureWeights, init_mixture_weights
from capsjax.routing.modified import modified_routing
from capsjax.routing.numerics import length
from capsjax.routing.primitives import agreement, weighted_sum
from capsjax.routing.prototype import init_prototype_weights, prototype_routing
from capsjax.routing.self_routed import SelfWeights, init_self_weights, self_routing
from capsjax.routing.squashing import exp_squash, squash
from capsjax.routing.uniform import uniform_routing
from capsjax.routing.vb import vb_routing
from capsjax.routing.votes import init_vote_weights
from capsjax.routing.weights import HeinsenWeights, PrototypeWeights
from capsjax.routing.windows import Window

__all__ = [
    "AttentionWeights",
    "HeinsenWeights",
    "InvertedAttentionWeights",
    "MixtureWeights",
    "PrototypeWeights",
    "RoutingOutput",
    "SelfWeights",
    "Window",
    "agreement",
    "attention_routing",
    "dynamic_routing",
    "em_routing",
    "exp_squash",
    "heinsen_routing",
    "init_attention_weights",
    "init_heinsen_weights",
    "init_inverted_attention_weights",
    "init_mixture_weights",
    "init_prototype_weights",
    "init_self_weights",
    "init_vote_weights",
    "inverted_attention_routing",
    "length",
    "modified_routing",
    "prototype_routing",
    "self_routing",
    "squash",
    "uniform_routing",
    "vb_routing",
    "weighted_sum",
]
