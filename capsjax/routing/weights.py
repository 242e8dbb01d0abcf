"""The weights that a method's equations and its fast path both read."""

from typing import NamedTuple

from jaxtyping import Array, Float


class HeinsenWeights(NamedTuple):
    """The weights of `heinsen_routing`.

    In the form for any number of inputs, every `inputs` axis has size 1, and the two slopes make
    β_use and β_ign affine functions of the input.
    """

    gate: Float[Array, "#inputs in_dim"]  # W_A
    gate_bias: Float[Array, "#inputs"]  # B_A
    vote_scale: Float[Array, "outputs in_dim"]  # W_F1
    vote_matrix: Float[Array, "in_dim out_dim"]  # W_F2
    vote_bias: Float[Array, "outputs out_dim"]  # B_F2
    prediction_matrix: Float[Array, "out_dim in_dim"]  # W_G1
    prediction_scale: Float[Array, "outputs in_dim"]  # W_G2
    prediction_bias: Float[Array, "outputs in_dim"]  # B_G2
    score_scale: Float[Array, "#inputs outputs"]  # W_S
    score_bias: Float[Array, "#inputs outputs"]  # B_S
    use: Float[Array, "#inputs outputs"]  # β_use
    ignore: Float[Array, "#inputs outputs"]  # β_ign
    use_slope: Float[Array, "in_dim outputs"] | None = None
    ignore_slope: Float[Array, "in_dim outputs"] | None = None


class PrototypeWeights(NamedTuple):
    """The weights of `prototype_routing`. None of them depends on the number of inputs."""

    projection: Float[Array, "in_dim out_dim"]  # MLP_proj
    projection_bias: Float[Array, "out_dim"]
    prototypes: Float[Array, "outputs out_dim"]  # Q
    output: Float[Array, "out_dim out_dim"]  # MLP_out
    output_bias: Float[Array, "out_dim"]
