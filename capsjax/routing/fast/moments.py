"""What passes between the iterations of EM and VB routing, with the batch as the last axis."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float


class Fit(NamedTuple):
    """An iteration's Gaussians. The next one's logits are prior − Σ_h precision·(V − mean)²."""

    mean: Float[Array, "outputs dim batch"]
    precision: Float[Array, "outputs dim batch"]
    prior: Float[Array, "outputs batch"]
    score: Float[Array, "outputs batch"]


class Moments(NamedTuple):
    """The sums Σ_i w_ij, Σ_i w_ij δ_ij and Σ_i w_ij δ_ij², for δ_ij = V_ij − centre_j."""

    centre: Float[Array, "outputs dim batch"]
    mass: Float[Array, "outputs 1 batch"]
    first: Float[Array, "outputs dim batch"]
    second: Float[Array, "outputs dim batch"]

    def total(self) -> Array:
        """Σ_i w_ij V_ij."""
        return self.first + self.mass * self.centre

    def scatter(self, mean: Array) -> Array:
        """Σ_i w_ij (V_ij − mean_j)². Rounding could take it below 0."""
        shift = mean - self.centre
        scatter = self.second - shift * (2 * self.first - self.mass * shift)
        return jnp.where(scatter < 0, 0, scatter)
