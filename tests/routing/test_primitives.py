"""`agreement` and `weighted_sum`, and the manual's routing that is made of them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from benchmarks.own_routing import manuals_routing
from capsjax import routing
from capsjax.errors import CapsjaxError
from tests.interpreter import interpret
from tests.routing.cases import assert_close, case


def arguments(leading, inputs, dtype=np.float32):
    u, _, w = case("dynamic", leading, (inputs, 4, 3, 5), dtype)
    random = np.random.default_rng(1)
    v, c = (random.normal(size=(*leading, *shape)) for shape in ((3, 5), (inputs, 3)))
    return u, w, v.astype(dtype), c.astype(dtype)


def ours(u, w, v, c):
    return routing.agreement(u, w, v), routing.weighted_sum(u, w, c)


def plain(u, w, v, c):
    votes = jnp.einsum("...id,idje->...ije", u, w)
    return jnp.sum(votes * v[..., None, :, :], -1), jnp.sum(votes * c[..., None], -3)


def gradients(both):
    return jax.grad(lambda *x: sum(jnp.sin(out).sum() for out in both(*x)), (0, 1, 2, 3))


@pytest.mark.parametrize(("leading", "inputs"), [((), 7), ((2, 3), 1), ((0,), 2), ((512,), 521)])
def test_values_and_two_orders_of_derivatives_are_those_of_the_votes(leading, inputs):
    """The last size takes three tiles on a CPU, and does not fill them."""
    x = arguments(leading, inputs, np.float64)

    def derivatives(both):
        return lambda *x: (both(*x), jax.jvp(gradients(both), x, x))

    with jax.enable_x64():
        assert_close(jax.jit(derivatives(ours))(*x), interpret(derivatives(plain))(*x), 1e-8)


def test_examples_may_share_outputs_and_couplings():
    u, w, v, c = arguments((2, 3), 7)
    assert_close(*(interpret(both)(u, w, v[0, 0], c[:, :1]) for both in (ours, plain)))


def test_bfloat16_poses_give_float32():
    u, *others = arguments((2,), 7)
    found = jax.jit(ours)(u.astype(jnp.bfloat16), *others)
    assert [x.dtype for x in found] == [np.float32] * 2
    assert_close(found, interpret(plain)(u, *others), 0.05)


def test_vmap_shard_map_and_export_with_a_free_batch():
    u, w, v, c = arguments((4,), 7)
    expected = interpret(plain)(u, w, v, c)
    assert_close(interpret(jax.vmap(ours, (0, None, 0, 0)))(u, w, v, c), expected)
    mesh, rows = jax.make_mesh((2,), ("batch",), axis_types=(AxisType.Auto,)), P("batch")
    specs = (rows, P(), rows, rows)
    mapped = jax.shard_map(gradients(ours), mesh=mesh, in_specs=specs, out_specs=specs)
    assert_close(jax.jit(mapped)(u, w, v, c), interpret(gradients(plain))(u, w, v, c))
    free = jax.export.symbolic_args_specs((u, v, c), "batch, ...")
    export = jax.export.export(jax.jit(lambda u, *x: ours(u, w, *x)), platforms=("cpu", "cuda"))
    assert_close(export(*free).call(u, v, c), expected)


@pytest.mark.oldest
def test_an_explicit_mesh_keeps_the_batch_split():
    u, w, v, c = arguments((4,), 7)
    expected = interpret(gradients(plain))(u, w, v, c)
    with jax.set_mesh(jax.make_mesh((2,), ("batch",), axis_types=(AxisType.Explicit,))):
        u, v, c = jax.device_put((u, v, c), P("batch"))
        found = jax.jit(gradients(ours))(u, w, v, c)
    assert found[0].sharding.spec[0] == "batch"
    assert_close(found, expected)


def test_a_precision_that_is_set_around_the_call_holds_for_its_gradient():
    def precise(*x):
        with jax.default_matmul_precision("highest"):
            return ours(*x)

    program = jax.jit(gradients(precise)).lower(*arguments((2,), 7)).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert len(products) >= 6
    assert all("HIGHEST" in line for line in products)


def test_wrong_axes_are_named():
    u, w, v, c = arguments((2, 2), 7)
    with pytest.raises(CapsjaxError, match=r"outputs must have axes \[..., outputs, out_dim\]"):
        routing.agreement(u, w, v.mT)
    with pytest.raises(CapsjaxError, match=r"couplings must have axes \[..., inputs, outputs\]"):
        routing.weighted_sum(u, w, c[0])


def test_the_manuals_dynamic_routing_is_ours():
    u, _, w = case("dynamic")
    assert_close(jax.jit(manuals_routing())(u, w), interpret(routing.dynamic_routing)(u, w))


def test_its_gradient_never_holds_the_votes():
    route = manuals_routing()
    u, w = (jax.ShapeDtypeStruct(x, np.float32) for x in ((64, 512, 8), (512, 8, 16, 64)))
    gradient = jax.jit(jax.grad(lambda *x: jnp.sin(route(*x).poses).sum(), (0, 1)))
    all_votes = 4 * 64 * 512 * 16 * 64
    assert gradient.lower(u, w).compile().memory_analysis().temp_size_in_bytes < all_votes
