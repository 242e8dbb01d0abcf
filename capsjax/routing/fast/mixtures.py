"""Fits a mixture of Gaussians to matrix votes, for EM and VB, a group of inputs at a time."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from capsjax.derivatives import varying_alike
from capsjax.routing.contract import RoutingOutput
from capsjax.routing.fast import mixture_tiles
from capsjax.routing.fast.groups import (
    batch_first,
    batch_last,
    group_sizes,
    in_groups,
    spare_examples,
    transform,
    transposed,
    with_batch,
)
from capsjax.routing.fast.moments import Fit, Moments
from capsjax.routing.fast.platforms import suits_tiles


def fit_mixture(
    poses: Float[Array, "*batch inputs dim"],
    activations: Float[Array, "*batch inputs"],
    transforms: Float[Array, "inputs side outputs side"],
    *,
    iterations: int,
    update: Callable[[Array, Moments], Fit],
    floor: float = -math.inf,
    share: Callable[[Array], Array] | None = None,
) -> RoutingOutput:
    """Alternates between couplings and Gaussians. Returns the last means, scores and couplings.

    An iteration passes over the votes once: it couples an input under the previous iteration's
    Gaussians, and adds its votes to the moments. These are taken about the previous mean, which
    is near the new one, so the variance loses little to cancellation.

    Args:
        poses: The matrices M, flattened row by row.
        activations: The inputs' a. A vote's weight is w_ij = a_i R_ij.
        transforms: W.
        iterations: The number of iterations. The first has R = 1/n.
        update: Fits the Gaussians, given the iteration's number (from 1) and its moments.
        floor: The couplings are R_ij = exp(ℓ_ij − max(ln Z_i, floor)), for Z_i = Σ_j exp ℓ_ij.
        share: Adds to each ln Z [..., inputs] what other sets of inputs claim of the same
            capsule. An iteration then needs a second pass.
    """
    leading, (inputs, side, outputs, _) = poses.shape[:-2], transforms.shape
    dim, dtype = side**2, activations.dtype
    poses, activations, transforms = varying_alike(poses, activations, transforms)
    # The product below is a plain one if poses and votes are transposed meanwhile.
    arrays = (batch_last(transposed(poses), leading), batch_last(activations, leading), transforms)
    batch = arrays[0].shape[-1]

    def compare(fit: Fit, pose: Array, transforms: Array) -> tuple[Array, Array]:
        votes = transform(transforms, pose.reshape(side, side * batch))
        offsets = votes.reshape(outputs, dim, batch) - fit.mean
        return offsets, fit.prior - jnp.sum(fit.precision * offsets**2, axis=1)

    def shared(evidence: Float[Array, "inputs batch"]) -> Array:
        if share is None:
            return evidence
        own = batch_first(with_batch(evidence, batch), leading)
        return with_batch(batch_last(share(own), leading), evidence.shape[-1], "wrap")

    def refit(group: int, number: Array, state: tuple[Fit, Array]) -> tuple[Fit, Array]:
        fit, _ = state
        # Tied to the iteration, or JAX would make all the votes once, before the loop, and keep
        # them.
        (poses, activations, transforms), _ = jax.lax.optimization_barrier((arrays, number))

        def weigh(pose: Array, transforms: Array) -> tuple[None, Array]:
            return None, jax.nn.logsumexp(compare(fit, pose, transforms)[1], axis=0)

        def step(
            pose: Array, activation: Array, transforms: Array, evidence: Array | None
        ) -> tuple[Any, Array]:
            offsets, logits = compare(fit, pose, transforms)
            evidence = jax.nn.logsumexp(logits, axis=0) if evidence is None else evidence
            couplings = jnp.where(number == 1, 1 / outputs, _couplings(logits, evidence, floor))
            shares = (activation * couplings)[:, None]
            weighted = shares * offsets
            return (shares, weighted, weighted * offsets), couplings

        evidence = None
        if share is not None:
            evidence = shared(in_groups(weigh, (poses, transforms), group)[1])
        inputs = (poses, activations, transforms, evidence)
        sums, couplings = in_groups(step, inputs, group)
        return update(number, Moments(fit.mean, *sums)), couplings

    def zeros(*shape: int) -> Array:  # under `shard_map`, these vary between devices as poses do
        return jnp.zeros_like(poses, dtype, (*shape, batch))

    wide, narrow = zeros(outputs, dim), zeros(outputs)
    blank = (Fit(wide, wide, narrow, narrow), zeros(inputs, outputs))

    def iterate(group: int, unroll: bool) -> tuple[Fit, Array]:
        return jax.lax.fori_loop(1, iterations + 1, partial(refit, group), blank, unroll=unroll)

    def couple(logits: Float[Array, "inputs outputs batch"]) -> Array:
        return _couplings(logits, shared(jax.nn.logsumexp(logits, axis=1))[:, None], floor)

    def in_tiles() -> tuple[Fit, Array]:
        padded = batch + spare_examples(batch)
        # The spare examples are copies. Empty ones have no variance, and could make gradients NaN.
        rows, activations = with_batch((batch_last(poses, leading), arrays[1]), padded, "wrap")
        found = mixture_tiles.iterate(rows, activations, transforms, iterations, update, couple)
        return with_batch(found, batch)

    groups = group_sizes(arrays[0], outputs * dim)
    on_cpu = partial(iterate, groups["cpu"], unroll=False)
    if side <= mixture_tiles.LONGEST_SIDE and suits_tiles(poses, outputs * dim):
        on_cpu = in_tiles
    # An accelerator takes many inputs at once. For the gradient, a loop would copy several arrays
    # as large as their votes into stacks, and out again.
    elsewhere = partial(iterate, groups["default"], unroll=True)
    fit, couplings = jax.lax.platform_dependent(cpu=on_cpu, default=elsewhere)
    mean, score, couplings = (batch_first(x, leading) for x in (fit.mean, fit.score, couplings))
    return RoutingOutput(transposed(mean), score, couplings)


def _couplings(logits: Array, evidence: Array, floor: float) -> Array:
    return jnp.exp(logits - jnp.maximum(evidence, floor))
