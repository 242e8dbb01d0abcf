"""A hand-written gradient serves reverse mode, and every other transformation still works."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from capsjax.derivatives import with_gradient

pytestmark = pytest.mark.oldest

X, W = np.linspace(-1, 1, 12, dtype="f").reshape(4, 3), np.float32([0.5, 2, -1])


def plain(x, w):
    return jnp.sin(x * w)


def gradient(x, w, bar):
    slope = bar * jnp.cos(x * w)
    return slope * w, (slope * x).sum(0)


def total(function):
    return lambda x, w: (function(x, w) ** 2).sum()


def by_device(function):
    mesh = jax.make_mesh((2,), ("batch",), axis_types=(AxisType.Auto,))
    specs = (P("batch"), P())
    return jax.shard_map(
        jax.grad(total(function), (0, 1)), mesh=mesh, in_specs=specs, out_specs=specs
    )


def twice(function):
    return lambda x, w: jax.lax.fori_loop(0, 2, lambda _, x: jax.checkpoint(function)(x, w), x)


def test_reverse_mode_takes_the_given_gradient():
    doubled = with_gradient(plain, lambda x, w, bar: gradient(x, w, 2 * bar))
    np.testing.assert_allclose(jax.grad(total(doubled))(X, W), 2 * jax.grad(total(plain))(X, W))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.jacfwd(f, (0, 1)),
        lambda f: jax.jacrev(f, (0, 1)),
        lambda f: jax.hessian(total(f), 1),
        lambda f: jax.jacfwd(jax.jacfwd(f, 1)),
        lambda f: jax.jacrev(jax.jacrev(f, 1)),
        lambda f: jax.jacrev(jax.jacfwd(f, 1)),
        lambda f: jax.grad(total(jax.vmap(lambda x, w: f(x[None], w), (0, None))), (0, 1)),
        lambda f: jax.grad(total(twice(f)), (0, 1)),
        by_device,
    ],
)
def test_every_transformation_gives_what_it_does_without(transform):
    found, expected = (jax.jit(transform(f))(X, W) for f in (with_gradient(plain, gradient), plain))
    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, atol=1e-5), found, expected)
