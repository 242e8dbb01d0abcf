"""Every fast path against its plain one, and what each of the two promises."""

from functools import partial
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from capsjax import routing
from capsjax.errors import CapsjaxError
from capsjax.layers import ConvCapsules
from capsjax.routing.prototype import prototype_map_routing
from tests.interpreter import interpret
from tests.platforms import as_for_cuda
from tests.routing import oracles
from tests.routing.cases import INITIALISERS, assert_close, case, function, random_layer

PATHS = ("auto", "plain")
SMALL = ((2, 3), (6, 4, 3, 5))
# Leading axes and sizes at which a CPU splits the work, in each of its ways.
GROUPS = ((128,), (48, 4, 16, 4))
SINGLY = ((128,), (3, 4, 40, 4))
TILES = ((32,), (512, 2, 43, 4))
MIXTURE_TILES = ((8, 32), (131, 4, 17, 4))  # the last tile is not full; the batch is padded


def values_and_gradients(run, route, *arguments):
    def total(*arguments):
        out = route(*arguments)
        return sum(jnp.sin(x).sum() for x in jax.tree.leaves(out)), out

    return run(jax.grad(total, tuple(range(len(arguments))), has_aux=True))(*arguments)


def loops(name, arguments, platform, **options):
    """How many loops the program has when it is compiled for that platform."""
    u, _, w = arguments
    traced = jax.jit(partial(function(name), **options)).trace(u, w)
    return traced.lower(lowering_platforms=(platform,)).as_text().count("stablehlo.while")


def both_paths(run, name, shapes, options):
    """Values and gradients by `run` on the path in `options`, and in NumPy on the plain one."""
    u, a, w = case(name, *shapes, np.float64)

    def route(u, a, w, **path):
        return function(name)(u, w, activations=a, mask=a > 0.2, **options | path)

    with jax.enable_x64():
        plain = values_and_gradients(interpret, partial(route, path="plain"), u, a, w)
        return values_and_gradients(run, route, u, a, w), plain


@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("dynamic", TILES, {}),
        ("modified", SMALL, {"iterations": 4}),
        ("prototype", SMALL, {}),
        ("heinsen", ((32,), (2048, 4, 17, 5)), {"iterations": 3}),
        ("self", GROUPS, {}),
        ("attention", SINGLY, {}),
        ("em", SINGLY, {"iterations": 2}),
        ("em", MIXTURE_TILES, {"start": "ones", "variance_floor": 0.0}),
        ("vb", GROUPS, {"iterations": 2}),
        ("inverted_attention", GROUPS, {"iterations": 3}),
    ],
)
def test_the_fast_path_has_the_plain_ones_values_and_gradients(name, shapes, options):
    assert_close(*both_paths(jax.jit, name, shapes, options), 1e-8)


@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("dynamic", SMALL, {"iterations": 4}),
        ("dynamic", SMALL, {"stop_gradient": True}),
        ("modified", SMALL, {"reading": "sum"}),
        ("prototype", ((), (3, 5, 3, 5)), {"activation": "softmax"}),
        ("heinsen", SMALL, {"iterations": 1, "normalize": False}),
        ("em", SMALL, {"iterations": 1, "start": "ones"}),
        ("vb", ((), (6, 9, 4, 9)), {}),
    ],
)
def test_so_it_has_with_other_options(name, shapes, options):
    assert_close(*both_paths(interpret, name, shapes, options), 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("name", INITIALISERS)
def test_so_has_the_plain_path_when_it_is_compiled_under_pmap(name):
    u, a, w = case(name, (2, 3), SMALL[1], np.float64)

    def route(u, a, w):
        return function(name)(u, w, activations=a, mask=a > 0.2, path="plain")

    with jax.enable_x64():
        found = values_and_gradients(partial(jax.pmap, in_axes=(0, 0, None)), route, u, a, w)
        expected = values_and_gradients(interpret, route, u, a, w)
    (*of_inputs, of_weights), out = jax.device_get(found)
    assert_close((of_inputs, jax.tree.map(lambda x: x.sum(0), of_weights), out), expected, 1e-8)


@pytest.mark.oldest
def test_so_has_prototype_routing_cell_by_cell_in_either_mode():
    arguments = case("prototype", (2, 12), (90, 4, 32, 32), np.float64)

    def derivatives(run, path):
        def route(u, a, w):
            return routing.prototype_routing(u, w, activations=a, path=path)

        forward = run(lambda *x: jax.jvp(route, x, x)[1])(*arguments)
        return forward, values_and_gradients(run, route, *arguments)

    with jax.enable_x64():
        assert "scatter" in jax.jit(routing.prototype_routing).lower(*arguments[::2]).as_text()
        assert_close(derivatives(jax.jit, "auto"), derivatives(interpret, "plain"), 1e-8)


@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("dynamic", TILES, {}),
        ("modified", SMALL, {"iterations": 4}),
        ("em", SINGLY, {"start": "ones"}),
        ("vb", GROUPS, {"iterations": 2}),
    ],
)
def test_so_has_the_program_for_a_gpu(name, shapes, options):
    assert_close(*both_paths(as_for_cuda, name, shapes, options), 1e-8)


@pytest.mark.parametrize("name", ["modified", "em", "vb"])
def test_only_a_cpu_keeps_the_rounds_in_a_loop(name):
    assert [loops(name, case(name), platform) for platform in ("cpu", "cuda")] == [1, 0]


@pytest.mark.parametrize(
    ("name", "shapes", "run"),
    [
        ("prototype", (2, 4, 6), jax.jit),
        ("heinsen", (16, 23, 23), jax.jit),
        ("vb", (2, 3, 5), interpret),
        pytest.param("vb", (8, 23, 21), jax.jit, marks=pytest.mark.slow),
        pytest.param("vb", (16, 15, 15), jax.jit, marks=pytest.mark.slow),  # a padded batch
    ],
)
def test_so_has_that_of_a_layer_that_routes_a_map_itself(name, shapes, run):
    """Heinsen's sizes are also those at which XLA can go wrong: see `layer_norm`."""
    u, a, _ = case(name, shapes, (8, 4, 8, 4), np.float64)

    def route(u, a, path):
        sizes = {"window": 3, "stride": 2, "padding": 1, "options": {"path": path}}
        layer = random_layer(ConvCapsules, name, 8, 4, 8, 4, **sizes, dtype=np.float64)
        return layer(u, a, mask=a > 0.2)

    with jax.enable_x64():
        fast = values_and_gradients(run, partial(route, path="auto"), u, a)
        plain = values_and_gradients(interpret, partial(route, path="plain"), u, a)
    assert_close(fast, plain, 1e-8)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        *((name, GROUPS) for name in ("self", "vb")),
        *((name, SINGLY) for name in ("attention", "em")),
        ("dynamic", TILES),
    ],
)
def test_the_work_is_split_for_a_cpu_and_not_for_a_gpu_whichever_traces_it(name, shapes):
    arguments = case(name, *shapes)
    on_gpu = loops(name, arguments, "cuda")
    assert on_gpu <= 1  # the rounds
    assert loops(name, arguments, "cpu") > on_gpu
    assert loops(name, arguments, "cpu", path="plain") <= 1


@pytest.mark.parametrize("name", INITIALISERS)
def test_the_plain_path_has_forward_and_second_derivatives_under_vmap_and_pmap(name):
    u, a, w = case(name, (2, 2), (3, 4, 2, 3), np.float64)
    rounds = {"iterations": 2} if name in ("dynamic", "modified", "em", "vb") else {}
    direction = np.random.default_rng(1).normal(size=u.shape[2:])

    def along(distance, u, a):
        out = function(name)(u + distance * direction, w, activations=a, path="plain", **rounds)
        return sum(jnp.sin(x).sum() for x in out)

    def derivatives(distance, u, a):
        value, slope = jax.jvp(lambda x: along(x, u, a), (distance,), (1.0,))
        return value, slope, jax.hessian(along)(distance, u, a)

    step = 1e-6
    with jax.enable_x64():
        mapped = jax.jit(jax.vmap(derivatives, (None, 0, 0)))
        jax.eval_shape(jax.pmap(mapped, in_axes=(None, 0, 0)), 0.0, u, a)
        before, at, after = (np.array(interpret(mapped)(x, u[0], a[0])) for x in (-step, 0.0, step))
    assert np.abs(at).min() > 1e-6
    np.testing.assert_allclose((after - before)[:2] / (2 * step), at[1:], rtol=1e-4)


@pytest.mark.parametrize("name", INITIALISERS)
def test_an_unknown_path_is_refused(name):
    u, _, w = case(name)
    with pytest.raises(CapsjaxError, match="Did you mean 'plain'"):
        function(name)(u, w, path="plane")


@pytest.mark.parametrize("reading", ["norm", "sum"])
def test_modified_routing_matches_plain_loops(reading):
    u, _, w = case("modified", ())
    found = interpret(partial(routing.modified_routing, reading=reading))(u, w)
    assert_close(found, oracles.modified_loops(u, w, reading))


@pytest.mark.parametrize(("activation", "residual"), [("mean", True), ("softmax", False)])
def test_prototype_routing_matches_plain_loops(activation, residual):
    u, a, w = case("prototype", (), (3, 5, 3, 5))
    route = interpret(partial(routing.prototype_routing, activation=activation, residual=residual))
    expected = oracles.prototype_loops(u, a, w, activation, u if residual else None)
    assert_close(route(u, w, activations=a), expected)


@pytest.mark.parametrize("path", PATHS)
def test_inverted_attention_matches_plain_loops_and_goes_on_from_its_outputs(path):
    u, _, w = case("inverted_attention", (), (5, 9, 3, 9))
    route = interpret(partial(routing.inverted_attention_routing, path=path))
    assert_close(route(u, w), oracles.inverted_attention_loops(u, w, 2))
    assert_close(route(u, w, outputs=route(u, w).poses), oracles.inverted_attention_loops(u, w, 4))


def test_prototype_windows_match_plain_loops_with_the_centre_as_residual():
    u, a, w = case("prototype", (1, 4, 6), (2, 5, 2, 5))
    route = interpret(partial(prototype_map_routing, window=routing.Window(3, 2, 1)))
    out = route(u, w, activations=a)
    assert out.couplings.shape == (1, 2, 3, 18, 2)
    np.testing.assert_allclose(out.couplings.sum(-1), 1, rtol=1e-5)
    for y, x in np.ndindex(2, 3):
        seen = (0, slice(max(2 * y - 1, 0), 2 * y + 2), slice(max(2 * x - 1, 0), 2 * x + 2))
        expected = oracles.prototype_loops(
            u[seen].reshape(-1, 5), a[seen].ravel(), w, residual=u[0, 2 * y, 2 * x]
        )
        assert_close((out.poses[0, y, x], out.activations[0, y, x]), expected[:2])
    assert_close(out.couplings[0, y, x], expected[2])  # the last window holds no padding


def test_heinsen_couplings_survive_scores_whose_sigmoids_underflow():
    u, _, w = case("heinsen", ())
    w = w._replace(score_bias=w.score_bias - 200)
    expected = jax.jit(partial(routing.heinsen_routing, path="plain"))(u, w)
    assert_close(jax.jit(routing.heinsen_routing)(u, w), expected, 1e-3)


@pytest.mark.parametrize("name", ["modified", "prototype", "self", "attention", "em"])
def test_the_gradient_never_holds_all_votes(name):
    batch, inputs, outputs, dim = 128, 256, 32, 64
    u, a, w = case(name, (batch,), (inputs, 16 if name != "em" else dim, outputs, dim))

    def total(u, w):
        out = function(name)(u, w, activations=a)
        return jnp.sin(out.poses).sum() + jnp.sin(out.activations).sum()

    compiled = jax.jit(jax.grad(total, (0, 1))).lower(u, w).compile()
    all_votes = 4 * batch * inputs * outputs * dim
    assert compiled.memory_analysis().temp_size_in_bytes < all_votes / 2


@pytest.mark.slow
@pytest.mark.parametrize("name", INITIALISERS)
def test_a_batch_may_be_split_by_an_explicit_mesh_or_by_shard_map(name):
    u, _, w = case(name, (4,))
    rows, plain = jax.P("batch"), {} if name == "uniform" else {"path": "plain"}

    def gradient(route):
        return jax.jit(jax.grad(lambda u, w: jnp.sin(route(u, w).activations).sum(), (0, 1)))

    expected = gradient(function(name))(u, w)
    with jax.set_mesh(
        jax.make_mesh((2,), ("batch",), axis_types=(jax.sharding.AxisType.Explicit,))
    ):
        mapped = jax.shard_map(function(name), in_specs=(rows, jax.P()), out_specs=rows)
        for route in (function(name), partial(function(name), **plain), mapped):
            assert_close(gradient(route)(jax.device_put(u, rows), w), expected, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shapes"),
    [*((name, ((4,),)) for name in INITIALISERS), ("dynamic", TILES), ("em", MIXTURE_TILES)],
)
def test_each_device_may_have_its_own_weights(name, shapes):
    u, _, w = case(name, *shapes)
    members = jax.tree.map(lambda x: np.stack([x, x / 2]), w)

    def gradient(route):
        return jax.jit(jax.grad(lambda u, w: jnp.sin(route(u, w).activations).sum(), (0, 1)))

    ensemble = jax.vmap(function(name), (None, 0))
    mapped = jax.shard_map(
        lambda u, w: jax.tree.map(
            lambda x: x[None], function(name)(u, jax.tree.map(itemgetter(0), w))
        ),
        mesh=jax.make_mesh((2,), ("member",), axis_types=(jax.sharding.AxisType.Auto,)),
        in_specs=(jax.P(), jax.P("member")),
        out_specs=jax.P("member"),
    )
    assert_close(gradient(mapped)(u, members), gradient(ensemble)(u, members), 1e-3)


@pytest.mark.slow
def test_the_gradient_of_a_large_prototype_window_is_the_plain_one():
    random = np.random.default_rng(0)
    u, a = random.normal(size=(32, 16, 16, 8, 8)), random.random((32, 16, 16, 8))

    def loss(layer, u, a):
        return sum(jnp.mean(x**2) for x in layer(u, a, mask=a > 0.4)[:2])

    def gradient(path):
        layer = ConvCapsules(
            "prototype", 8, 8, 16, 8, window=3, options={"path": path}, rngs=nnx.Rngs(0)
        )
        return nnx.jit(nnx.grad(loss, argnums=(0, 1)))(layer, u, a)[1] * u.size

    assert_close(*map(gradient, PATHS), 1e-3)


@pytest.mark.parametrize("name", ["dynamic", "modified", "uniform"])
def test_a_squash_s_name_is_refused(name):
    u, _, w = case(name)
    with pytest.raises(CapsjaxError, match="must be a function"):
        function(name)(u, w, squash="exp_squash")
