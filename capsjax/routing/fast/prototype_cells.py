"""Prototype routing's two sums over a cell's inputs and their gradient, arranged for a CPU.

With the logits b = uA + α and the values p = uB + β, the sums are s_j = Σ_i c_ij p_i and
m_j = Σ_i a_i σ(b_ij). With a bar for a gradient:

    p̄_i = Σ_j c_ij s̄_j,    b̄_ij = c_ij (p_i·s̄_j − p_i·p̄_i) + a_i m̄_j σ′(b_ij).

Autodiff would take the softmax's sum over the outputs, where p_i·p̄_i is one over a pose.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from capsjax.derivatives import with_gradient
from capsjax.fusion import materialized

Affine = tuple[Float[Array, "in_dim out"], Float[Array, " out"]]

_CELLS_A_PRODUCT = 16


def _terms(poses: Array, to_logits: Affine, to_values: Affine) -> tuple[Array, ...]:
    """The powers exp(b), the reciprocal of their sum, p times that, and σ(b)."""
    cells, rows = len(poses), lax.collapse(poses, 0, 2)
    logits = materialized(rows @ to_logits[0] + to_logits[1])
    shifted = materialized(logits - lax.stop_gradient(logits.max(1, keepdims=True)))
    # A cell is one row here: LLVM unrolls a short one, and then no longer uses whole vectors.
    powers = materialized(jnp.exp(shifted.reshape(cells, -1))).reshape(logits.shape)
    sigmoids = materialized(jax.nn.sigmoid(logits.reshape(cells, -1)))
    scale = 1 / powers.sum(1, keepdims=True)
    values = materialized((rows @ to_values[0] + to_values[1]) * scale)
    return tuple(x.reshape(*poses.shape[:2], -1) for x in (powers, scale, values, sigmoids))


def _sums(
    poses: Float[Array, "cells inputs in_dim"],
    activations: Float[Array, "cells inputs 1"],
    to_logits: Affine,
    to_values: Affine,
) -> tuple[Float[Array, "cells outputs out_dim"], Float[Array, "cells outputs"]]:
    powers, _, values, sigmoids = _terms(poses, to_logits, to_values)
    return powers.mT @ values, (activations.mT @ sigmoids)[:, 0]


def _gradient(
    poses: Array, activations: Array, to_logits: Affine, to_values: Affine, bars: tuple[Array, ...]
) -> tuple[Any, ...]:
    powers, scale, values, sigmoids = _terms(poses, to_logits, to_values)
    sums_bar, scores_bar = bars
    values_bar = materialized(scale * (powers @ sums_bar))
    centre = materialized(jnp.sum(values * values_bar, axis=2))[..., None]
    logits_bar = powers * (values @ sums_bar.mT - centre)
    logits_bar += activations * scores_bar[:, None] * sigmoids * (1 - sigmoids)
    logits_bar = materialized(logits_bar)

    def through(affine: Affine, bar: Array) -> tuple[Array, Affine]:
        # A few cells at a time, so that the product transposes the poses within the cache.
        parts = len(poses) // math.gcd(len(poses), _CELLS_A_PRODUCT)
        left, right = (x.reshape(parts, -1, x.shape[2]) for x in (poses, bar))
        rows = lax.collapse(bar, 0, 2)
        return rows @ affine[0].T, ((left.mT @ right).sum(0), rows.sum(0))

    (first, to_logits_bar), (second, to_values_bar) = map(
        through, (to_logits, to_values), (logits_bar, values_bar)
    )
    poses_bar = (first + second).reshape(poses.shape)
    return poses_bar, sigmoids @ scores_bar[..., None], to_logits_bar, to_values_bar


cell_sums = with_gradient(_sums, _gradient)
