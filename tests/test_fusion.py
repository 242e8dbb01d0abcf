import jax
import numpy as np
import pytest

from capsjax.fusion import materialized


@pytest.mark.parametrize("shape", [(3, 4, 2), (5,), (3, 1), (0, 4)])
def test_stored_changes_no_value_or_gradient(shape):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    out, backward = jax.vjp(materialized, x)
    np.testing.assert_array_equal(out, x)
    np.testing.assert_array_equal(backward(2 * x)[0], 2 * x)


def test_xla_computes_a_stored_array_once():
    def uses(x, keep):
        shared = keep(x - x * x)
        return shared.T * 2, shared * 3

    def subtractions(keep):
        lowered = jax.jit(uses, static_argnums=1).lower(np.ones((64, 32), np.float32), keep)
        return lowered.compile().as_text().count(" subtract(")

    assert subtractions(materialized) == 1
    assert subtractions(lambda x: x) > 1, "XLA no longer recomputes: `stored` can go."
