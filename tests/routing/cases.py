"""The routing functions, with random weights and inputs that cost no compilation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from capsjax import routing

INITIALISERS = {
    "dynamic": None,
    "modified": None,
    "uniform": None,
    "prototype": routing.init_prototype_weights,
    "heinsen": routing.init_heinsen_weights,
    "self": routing.init_self_weights,
    "em": routing.init_mixture_weights,
    "vb": routing.init_mixture_weights,
    "attention": routing.init_attention_weights,
    "inverted_attention": routing.init_inverted_attention_weights,
}


def function(name):
    return getattr(routing, f"{name}_routing")


@functools.cache
def weight_shapes(name, sizes):
    if INITIALISERS[name]:
        return jax.eval_shape(lambda: INITIALISERS[name](jax.random.key(0), *sizes))
    return jax.ShapeDtypeStruct(sizes, np.float32)


def case(name, leading=(2,), sizes=(7, 4, 3, 5), dtype=np.float32, seed=0):
    """Poses, activations and weights. Matrix poses take their output dimension from the input."""
    random = np.random.default_rng(seed)
    if name in ("em", "vb", "inverted_attention"):
        sizes = (*sizes[:3], sizes[1])
    shapes = weight_shapes(name, sizes)
    weights = jax.tree.map(lambda x: random.normal(0, 0.5, x.shape).astype(dtype), shapes)
    poses = random.normal(size=(*leading, *sizes[:2])).astype(dtype)
    return poses, random.uniform(0.1, 1, poses.shape[:-1]).astype(dtype), weights


def random_layer(kind, *arguments, dtype=np.float32, **options):
    """A layer with random parameters, and statistics of 1."""
    random = np.random.default_rng(2)
    abstract = nnx.eval_shape(lambda: kind(*arguments, **options, rngs=nnx.Rngs(0)))
    graph, parameters, statistics = nnx.split(abstract, nnx.Param, ...)
    return nnx.merge(
        graph,
        jax.tree.map(lambda x: jnp.asarray(random.normal(0, 0.5, x.shape), dtype), parameters),
        jax.tree.map(lambda x: jnp.asarray(np.ones(x.shape), dtype), statistics),
    )


def assert_close(found, expected, tolerance=1e-4):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert x.shape == y.shape
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance, equal_nan=False)
