"""Routing between capsules, as pure functions that need only JAX.

Each takes poses `[..., inputs, in_dim]` and weights, then keyword-only `activations` and options,
and returns a `RoutingOutput`. docs/routing.md compares them.
"""

from capsjax.routing.contract import RoutingOutput
from capsjax.routing.dynamic import dynamic_routing
from capsjax.routing.modified import modified_routing
from capsjax.routing.squashing import exp_squash, squash
from capsjax.routing.uniform import uniform_routing
from capsjax.routing.windows import Window

__all__ = [
    "RoutingOutput",
    "Window",
    "dynamic_routing",
    "exp_squash",
    "modified_routing",
    "squash",
    "uniform_routing",
]
