"""Our Muon is Optax's, on either platform."""

import chex
import jax
import numpy as np
import optax
import pytest

from capsjax.recipe.muon import kernel_muon
from tests.platforms import as_for_cuda

# Tall, wide and square matrices of several heights, and one for a stack of its own.
SHAPES = [(3, 3, 2, 4), (3, 3, 4, 4), (1, 1, 3, 7), (1, 1, 5, 5), (2, 2, 35, 130), (1, 9, 1, 2)]
SCHEDULE = optax.linear_schedule(0.1, 0.05, 3)


def kernels(seed):
    rng = np.random.default_rng(seed)
    return {str(i): 10.0**-i * rng.standard_normal(shape, "f") for i, shape in enumerate(SHAPES)}


def two_steps(optimizer):
    def run(weights, first, second):
        _, state = optimizer.update(first, optimizer.init(weights), weights)
        return optimizer.update(second, state, weights)

    return run


@pytest.mark.oldest
@pytest.mark.parametrize("run", [jax.jit, as_for_cuda])
def test_the_updates_and_the_state_are_those_of_optax(run):
    axes = optax.contrib.MuonDimensionNumbers((0, 1, 2), 3)
    theirs = optax.contrib.muon(
        SCHEDULE, weight_decay=0.3, muon_weight_dimension_numbers=axes, consistent_rms=0.2
    )
    arguments = [kernels(seed) for seed in range(3)]
    for gradients in arguments[1:]:
        gradients["1"] *= 0  # which has no norm to divide by
    found = run(two_steps(kernel_muon(SCHEDULE, 0.3)))(*arguments)
    assert all(np.isfinite(x).all() for x in found[0].values())
    chex.assert_trees_all_close(found, jax.jit(two_steps(theirs))(*arguments), atol=2e-6)


def test_a_gpu_makes_no_more_products_for_more_kernels():
    def products(count):
        weights = {str(i): np.zeros((3, 3, 2 + i, 4 + i), "f") for i in range(count)}
        muon = kernel_muon(SCHEDULE, 0.3)
        traced = jax.jit(muon.update).trace(weights, muon.init(weights), weights)
        return traced.lower(lowering_platforms=("cuda",)).as_text().count("dot_general")

    assert products(4) == products(1) > 0
