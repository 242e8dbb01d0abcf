"""A user's own routing, as docs/routing.md shows it."""

import jax
import jax.numpy as jnp
from flax import nnx

from capsjax.routing import RoutingOutput, exp_squash, length, weighted_sum


class GatedRouting(nnx.Module):
    """Couplings that are learned, and do not depend on the image."""

    def __init__(self, in_capsules, in_dim, out_capsules, out_dim, *, rngs, scale=0.05):
        shape = (in_capsules, in_dim, out_capsules, out_dim)
        self.weights = nnx.Param(scale * jax.random.normal(rngs.params(), shape))
        self.logits = nnx.Param(jnp.zeros((in_capsules, out_capsules)))

    def __call__(self, poses, activations=None):
        couplings = jax.nn.softmax(self.logits[...])
        out = exp_squash(weighted_sum(poses, self.weights[...], couplings))
        couplings = jnp.broadcast_to(couplings, (*poses.shape[:-2], *couplings.shape))
        return RoutingOutput(out, length(out), couplings)
