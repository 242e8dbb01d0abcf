"""What EM and VB routing share: both fit a mixture of Gaussians to votes that are matrices."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.errors import CapsjaxError
from capsjax.routing.contract import check_shapes, check_weights
from capsjax.routing.numerics import product, uniform


class MixtureWeights(NamedTuple):
    """The weights of `em_routing` and `vb_routing`, whose poses are flat side × side matrices."""

    transforms: Float[Array, "inputs side outputs side"]  # W: the vote is M_i @ W[i, :, j, :]
    cost_bias: Float[Array, "outputs"]  # β_u
    activation_bias: Float[Array, "outputs"]  # β_a


def init_mixture_weights(
    key: Array, inputs: int, in_dim: int, outputs: int, out_dim: int, *, scale: float | None = None
) -> MixtureWeights:
    """Zero biases, and uniform transforms of deviation `scale`.

    By default the votes are as large as the poses.
    """
    side = matrix_side(in_dim, out_dim)
    scale = 1 / math.sqrt(side) if scale is None else scale
    transforms = uniform(key, (inputs, side, outputs, side), math.sqrt(3) * scale)
    return MixtureWeights(
        transforms, jnp.zeros(outputs, jnp.float32), jnp.zeros(outputs, jnp.float32)
    )


def matrix_side(in_dim: int, out_dim: int) -> int:
    side = math.isqrt(in_dim)
    if side**2 != in_dim or out_dim != in_dim:
        raise CapsjaxError(
            "EM, VB and inverted attention routing have square matrices as poses: in_dim and "
            f"out_dim must be the same square, such as 16, not {in_dim} and {out_dim}."
        )
    return side


def check_mixture(poses: Array, weights: MixtureWeights, activations: Array | None) -> None:
    """Checks the shapes, and that each pose is a flat matrix of the weights' side."""
    check_weights(weights, MixtureWeights)
    check_shapes(
        poses,
        activations,
        transforms=(weights.transforms, "inputs side outputs side"),
        cost_bias=(weights.cost_bias, "outputs"),
        activation_bias=(weights.activation_bias, "outputs"),
    )
    check_matrices(poses, weights.transforms)


def check_matrices(poses: Array, transforms: Array) -> None:
    side = transforms.shape[1]
    if poses.shape[-1] != side**2:
        raise CapsjaxError(
            f"poses must be flat {side}x{side} matrices, as the transforms are, so in_dim must be "
            f"{side**2}, not {poses.shape[-1]}."
        )


def matrix_votes(
    poses: Float[Array, "*batch inputs dim"], transforms: Float[Array, "inputs side outputs side"]
) -> Float[Array, "*batch inputs outputs dim"]:
    """V_ij = M_i W_ij, flattened row by row as the poses are."""
    side = transforms.shape[1]
    matrices = poses.reshape(*poses.shape[:-1], side, side)
    votes = product("...ipk,ikjq->...ijpq", matrices, transforms, poses.dtype)
    return votes.reshape(*votes.shape[:-2], side**2)


def sum_inputs(
    x: Float[Array, "*batch inputs outputs dim"],
) -> Float[Array, "*batch 1 outputs dim"]:
    """Σ_i, in a shape that broadcasts against the votes."""
    return x.sum(axis=-3, keepdims=True)


def annealing(iteration: Any) -> Any:
    """The share of EM's final inverse temperature that an iteration has, counted from 1."""
    return 1 - 0.95**iteration
