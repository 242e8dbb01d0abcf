"""`optax.contrib.muon` for convolution kernels, in fewer launches on an accelerator.

Optax orthogonalises each kernel in a loop of its own, of some thirty-five small launches. But
X ← aX + (bA + cA²)X, for A = XXᵀ, leaves rows and columns of zeros at zero, and they add nothing
to A. So matrices with about as many rows can be padded to one shape, and iterated as one stack.
"""

import math
from collections import defaultdict
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

Kernel = Float[Array, "rows columns in_channels out_channels"]

_ITERATIONS = 5
_ROWS_A_TILE = 128  # a GPU multiplies in tiles of about this height, however few rows there are
_ADAM_RMS = 0.2  # about the size of AdamW's steps, at a learning rate of 1


def kernel_muon(schedule: optax.Schedule, decay: float) -> optax.GradientTransformation:
    """The updates and the state of Optax's Muon with `consistent_rms`, for a dict of kernels."""
    axes = optax.contrib.MuonDimensionNumbers((0, 1, 2), 3)
    momentum = partial(
        optax.contrib.scale_by_muon, weight_dimension_numbers=partial(jax.tree.map, lambda _: axes)
    )
    singly = momentum(ns_steps=_ITERATIONS)

    def in_stacks(gradients: Any, state: Any) -> tuple[Any, Any]:
        # With no iterations and this preconditioning, Optax returns the momentum as it is.
        momenta, state = momentum(ns_steps=0, preconditioning="schatten").update(gradients, state)
        kernels, tree = jax.tree.flatten(momenta)
        return tree.unflatten(_orthogonalised(kernels, state.ns_coeffs)), state

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        return jax.lax.platform_dependent(updates, state, cpu=singly.update, default=in_stacks)

    def sized(step: Any, _: Any) -> Kernel:
        return jnp.sqrt(max(math.prod(step.shape[:3]), step.shape[3])) * _ADAM_RMS * step

    muon = optax.chain(
        optax.GradientTransformation(singly.init, update),
        optax.stateless_with_tree_map(sized),
        optax.add_decayed_weights(decay),
        optax.scale_by_learning_rate(schedule),
    )
    # Optax's Muon state, and so our checkpoints, include an Adam. It gets no parameters here.
    labels = partial(jax.tree.map, lambda _: "muon")
    return optax.partition({"muon": muon, "adam": optax.adamw(schedule)}, labels)


def _orthogonalised(kernels: list[Kernel], coefficients: Float[Array, "3"]) -> list[Kernel]:
    """Newton–Schulz iteration on each kernel, as a matrix of norm 1, transposed if it is tall."""
    flat = [x.reshape(-1, x.shape[-1]) for x in kernels]
    is_tall = [len(x) > x.shape[1] for x in flat]
    matrices = [x.T if tall else x for x, tall in zip(flat, is_tall, strict=True)]
    by_tiles = defaultdict(list)
    for place, matrix in enumerate(matrices):
        by_tiles[math.ceil(len(matrix) / _ROWS_A_TILE)].append(place)

    for places in by_tiles.values():
        shapes = np.array([matrices[place].shape for place in places])
        edges = [[(0, rows), (0, columns)] for rows, columns in shapes.max(axis=0) - shapes]
        x = jnp.stack([jnp.pad(matrices[i], edge) for i, edge in zip(places, edges, strict=True)])
        x /= jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-8
        (a, b, c), identity = coefficients.astype(x.dtype), jnp.eye(x.shape[1], dtype=x.dtype)[None]
        for _ in range(_ITERATIONS):
            gram = x @ x.mT
            x = (a * identity + b * gram + c * (gram @ gram)) @ x
        for place, matrix, (rows, columns) in zip(places, x, shapes, strict=True):
            matrices[place] = matrix[:rows, :columns]
    results = zip(matrices, is_tall, kernels, strict=True)
    return [(x.T if tall else x).reshape(kernel.shape) for x, tall, kernel in results]
