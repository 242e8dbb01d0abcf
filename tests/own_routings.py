"""Routings written as a user would write them, outside the package."""

import jax
import jax.numpy as jnp
from flax import nnx

from capsjax import routing


class FixedRouting(nnx.Module):
    """Couplings that are learned, and do not depend on the image."""

    def __init__(self, in_capsules, in_dim, out_capsules, out_dim, *, rngs, scale=0.05):
        shape = (in_capsules, in_dim, out_capsules, out_dim)
        self.weights = nnx.Param(scale * jax.random.normal(rngs.params(), shape))
        self.logits = nnx.Param(jnp.zeros((in_capsules, out_capsules)))

    def __call__(self, poses, activations=None):
        couplings = jax.nn.softmax(self.logits[...])
        out = routing.exp_squash(routing.weighted_sum(poses, self.weights[...], couplings))
        couplings = jnp.broadcast_to(couplings, (*poses.shape[:-2], *couplings.shape))
        return routing.RoutingOutput(out, routing.length(out), couplings)


class GatedRouting(nnx.Module):
    def __init__(self, in_capsules, in_dim, out_capsules, out_dim, *, rngs, sharpness=1.0):
        shape = (in_capsules, in_dim, out_capsules, out_dim)
        self.weights = nnx.Param(0.1 * jax.random.normal(rngs.params(), shape))
        self.gates = nnx.Linear(in_dim, out_capsules, rngs=rngs)
        self.sharpness = sharpness

    def __call__(self, poses, activations=None):
        couplings = jax.nn.softmax(self.sharpness * self.gates(poses))
        sums = jnp.einsum("...in,...id,idne->...ne", couplings, poses, self.weights[...])
        out = routing.squash(sums)
        return routing.RoutingOutput(out, jnp.sqrt((out**2).sum(-1) + 1e-12), couplings)


class NoisyRouting(GatedRouting):
    """Keeps random state, and an array that is no variable."""

    def __init__(self, *sizes, rngs):
        super().__init__(*sizes, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.scale = jnp.full(sizes[1], 2.0)

    def __call__(self, poses, activations=None):
        return super().__call__(self.dropout(poses) * self.scale)
