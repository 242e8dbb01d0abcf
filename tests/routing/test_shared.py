"""Transforms that all inputs share, against the same ones repeated for each input."""

from functools import partial

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from capsjax import CapsjaxError, routing
from tests.interpreter import interpret
from tests.routing.cases import assert_close, case


def primitives(u, w):
    outputs = jnp.sin(u[..., : w.shape[-2], :1] + np.arange(w.shape[-1]))
    agreements = routing.agreement(u, w, outputs)
    return agreements, routing.weighted_sum(u, w, jnp.sin(agreements))


FUNCTIONS = {
    "dynamic": routing.dynamic_routing,
    "dynamic, plain": partial(routing.dynamic_routing, path="plain"),
    "dynamic, once": partial(routing.dynamic_routing, iterations=1),
    "dynamic, stopped": partial(routing.dynamic_routing, stop_gradient=True),
    "modified": routing.modified_routing,
    "modified, plain": partial(routing.modified_routing, path="plain"),
    "uniform": routing.uniform_routing,
    "primitives": primitives,
}
TUNED = ["dynamic", "modified", "uniform", "primitives"]


def arguments(leading=(2,)):
    u, _, w = case("dynamic", leading)
    return u, w[0]


def repeated(function):
    return lambda u, w: function(u, jnp.broadcast_to(w, (u.shape[-2], *w.shape)))


def with_gradients(function):
    def total(u, w):
        out = function(u, w)
        return sum(jnp.sin(x).sum() for x in out), out

    return jax.grad(total, (0, 1), has_aux=True)


@pytest.mark.parametrize("leading", [(), (2, 6)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_are_those_of_repeated_weights(name, leading):
    function, x = FUNCTIONS[name], arguments(leading)
    assert_close(*(interpret(with_gradients(f))(*x) for f in (function, repeated(function))))


@pytest.mark.parametrize("name", TUNED)
def test_neither_the_votes_nor_repeated_weights_are_held(name):
    """With two examples, either would be far larger than the poses and the couplings."""
    u, w = (jax.ShapeDtypeStruct(x, np.float32) for x in ((2, 4096, 8), (8, 4, 256)))
    compiled = jax.jit(with_gradients(FUNCTIONS[name])).lower(u, w).compile()
    votes = 4 * 2 * 4096 * 4 * 256
    assert compiled.memory_analysis().temp_size_in_bytes < votes / 8


@pytest.mark.parametrize("name", TUNED[:3])
def test_one_export_serves_sets_of_any_length_and_order(name):
    u, w = arguments()
    free = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, inputs, 4"), np.float32)
    export = jax.export.export(jax.jit(lambda u: FUNCTIONS[name](u, w).poses))(free)
    padded = interpret(lambda u: FUNCTIONS[name](u, w, mask=np.arange(7) < 4).poses)(u)
    assert_close(export.call(u[:, [2, 0, 3, 1]]), padded)


def test_a_long_sum_of_bfloat16_poses_keeps_its_precision():
    u, w = np.full((5000, 4), 0.001, np.float32), arguments()[1]
    found = jax.jit(routing.dynamic_routing)(u.astype(jnp.bfloat16), w)
    assert [x.dtype for x in found] == [np.float32] * 3
    assert_close(found, interpret(routing.dynamic_routing)(u, w), 0.03)


@pytest.mark.oldest
def test_an_explicit_mesh_keeps_the_batch_split():
    u, w = arguments((4,))
    expected = interpret(with_gradients(repeated(routing.dynamic_routing)))(u, w)
    with jax.set_mesh(jax.make_mesh((2,), ("batch",), axis_types=(AxisType.Explicit,))):
        found = jax.jit(with_gradients(routing.dynamic_routing))(jax.device_put(u, P("batch")), w)
    assert found[0][0].sharding.spec[0] == "batch"
    assert_close(found, expected)


def test_wrong_axes_are_refused():
    u, w = arguments()
    with pytest.raises(CapsjaxError, match=r"axes \[in_dim, outputs, out_dim\].*in_dim is 4"):
        routing.uniform_routing(u, w.T)
