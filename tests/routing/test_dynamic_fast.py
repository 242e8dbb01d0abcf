"""Dynamic routing in tiles is the same function as the plain path, wherever it runs."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from capsjax import fusion
from capsjax.routing import dynamic_routing, exp_squash, squash
from capsjax.routing.fast import dynamic as fast
from tests.interpreter import interpret
from tests.platforms import as_for_cuda

LARGE = ((32, 512, 2), (512, 2, 43, 4))  # "auto" takes tiles


@pytest.fixture
def _in_tiles(monkeypatch):
    """Has a CPU take tiles at any size."""
    monkeypatch.setattr(fast, "suits_tiles", lambda *_: True)


in_tiles = pytest.mark.usefixtures("_in_tiles")


def arrays(batch=(6,), inputs=11, dtype=np.float32):
    rng = np.random.default_rng(0)
    return (
        rng.normal(size=(*batch, inputs, 3)).astype(dtype),
        rng.normal(size=(inputs, 3, 5, 2)).astype(np.promote_types(dtype, np.float32)) * 0.5,
    )


def shapes(*given):
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in given]


def with_gradients(path, **options):
    """Every output, and the gradients of a loss that reads them all."""

    def loss(poses, weights):
        out = dynamic_routing(poses, weights, path=path, **options)
        return sum(jnp.sin(3 * x + 1).sum() for x in out), out

    return jax.grad(loss, (0, 1), has_aux=True)


def pose_gradients(path="auto", **options):
    def loss(poses, weights):
        return jnp.sin(dynamic_routing(poses, weights, path=path, **options).poses).sum()

    return jax.grad(loss, (0, 1))


def assert_same(actual, expected, tolerance=2e-5):
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
        assert np.abs(got - wanted).max() <= tolerance * np.abs(wanted).max()


def assert_paths_agree(make, *arguments, run=jax.jit, tolerance=2e-5):
    assert_same(run(make("auto"))(*arguments), interpret(make("plain"))(*arguments), tolerance)


@pytest.mark.parametrize(
    ("batch", "inputs", "options"),
    [
        ((3, 2), 11, {"iterations": 4, "squash": exp_squash}),
        ((), 1, {"iterations": 2}),
        ((4, 64), 16, {"stop_gradient": True}),
    ],
)
@in_tiles
def test_outputs_and_gradients(batch, inputs, options):
    assert_paths_agree(partial(with_gradients, **options), *arrays(batch, inputs))


@pytest.mark.slow
@in_tiles
def test_float64_in_several_chunks():
    with jax.enable_x64():
        assert_paths_agree(with_gradients, *arrays((390,), 13, np.float64), tolerance=1e-12)


@in_tiles
def test_bfloat16_is_as_near_to_float32_as_its_rounding_allows():
    poses, weights = arrays(dtype=jnp.bfloat16)
    rounded = [x.astype(jnp.bfloat16).astype(np.float32) for x in (poses, weights)]
    (poses_bar, weights_bar), out = interpret(with_gradients("plain"))(*rounded)
    gradients, tiled = jax.jit(with_gradients("auto"))(poses, weights)
    assert_same(tiled, out)
    assert_same(gradients, (poses_bar.astype(jnp.bfloat16), weights_bar), 2e-2)


@pytest.mark.parametrize("iterations", [3, 6])
def test_a_gpu_loses_little_by_rounding_the_votes_to_bfloat16(iterations):
    poses, weights = arrays(dtype=jnp.bfloat16)
    found = as_for_cuda(with_gradients("auto", iterations=iterations))(poses, weights)
    assert_same(
        found, jax.jit(with_gradients("plain", iterations=iterations))(poses, weights), 2e-2
    )


@in_tiles
def test_a_squash_with_learned_parameters_under_vmap():
    def make(path):
        def loss(scale, poses, weights):
            own = lambda sums: squash(scale * sums)  # noqa: E731
            return jnp.sin(dynamic_routing(poses, weights, squash=own, path=path).poses).sum()

        return jax.vmap(jax.grad(loss, (0, 1, 2)), (0, 0, None))

    assert_paths_agree(make, np.float32([[0.5, 2], [3, 1]]), *arrays((2, 3)), run=interpret)


@in_tiles
def test_zero_poses_and_huge_logits_stay_finite():
    poses, weights = arrays()
    poses[0], poses[1] = 0, 1e4 * poses[1]
    gradients = jax.jit(pose_gradients())(poses, weights)
    assert all(np.isfinite(x).all() for x in gradients)


@in_tiles
def test_an_unhashable_squash_and_an_empty_batch():
    class Unhashable(list):
        __call__ = staticmethod(squash)

    route = partial(dynamic_routing, squash=Unhashable())
    for batch in (0, 2):
        assert jax.eval_shape(route, *arrays((batch,))).couplings.shape == (batch, 11, 5)


@pytest.mark.slow
@in_tiles
def test_second_derivatives():
    def make(path):
        return jax.grad(lambda *x: sum((g**2).sum() for g in pose_gradients(path)(*x)), (0, 1))

    assert_paths_agree(make, *arrays(inputs=3), run=interpret, tolerance=2e-4)


@in_tiles
def test_a_sharded_batch_is_never_gathered():
    poses, weights = arrays((256,), 4)
    mesh = jax.make_mesh((2,), ("batch",), axis_types=(AxisType.Auto,))
    sharded = jax.device_put(poses, NamedSharding(mesh, P("batch")))
    compiled = jax.jit(with_gradients("auto")).lower(sharded, weights).compile()
    for collective in ("all-gather", "all-to-all", "collective-permute"):
        assert collective not in compiled.as_text()
    assert_same(compiled(sharded, weights), interpret(with_gradients("plain"))(poses, weights))


@pytest.mark.slow
@in_tiles
def test_pmap_and_shard_map():
    poses, weights = arrays((2, 3), 2)
    expected = interpret(pose_gradients("plain"))(poses, weights)
    poses_bar, shares = jax.pmap(pose_gradients(), in_axes=(0, None))(poses, weights)
    assert_same((poses_bar, np.asarray(shares).sum(0)), expected)
    mesh = jax.make_mesh((2,), ("batch",), axis_types=(AxisType.Auto,))
    specs = (P("batch"), P())
    mapped = jax.shard_map(pose_gradients(), mesh=mesh, in_specs=specs, out_specs=specs)
    assert_same(jax.jit(mapped)(poses, weights), expected)


def test_a_mesh_with_explicit_axes():
    mesh = jax.make_mesh((2,), ("batch",), axis_types=(AxisType.Explicit,))
    poses = jax.ShapeDtypeStruct(LARGE[0], jnp.float32, sharding=NamedSharding(mesh, P("batch")))
    with jax.set_mesh(mesh):
        poses_bar, _ = jax.eval_shape(pose_gradients(), poses, *shapes(LARGE[1]))
    assert poses_bar.sharding.spec[0] == "batch"


def test_export_with_a_symbolic_batch():
    poses, weights = arrays()
    free = jax.export.symbolic_shape("batch, 11, 3")
    route = jax.jit(lambda poses: tuple(dynamic_routing(poses, weights)))
    exported = jax.export.export(route, platforms=("cpu", "cuda"))(*shapes(free))
    assert_same(exported.call(poses), interpret(dynamic_routing)(poses, weights))


def test_auto_holds_the_votes_only_for_small_layers_and_accelerators():
    def holds_votes(poses, weights, platform):
        traced = jax.jit(lambda *x: dynamic_routing(*x).poses).trace(*shapes(poses, weights))
        votes = "x".join(map(str, (*poses[:2], *weights[2:])))
        return f"tensor<{votes}xf32>" in traced.lower(lowering_platforms=(platform,)).as_text()

    assert not holds_votes(*LARGE, "cpu")
    assert holds_votes(*LARGE, "cuda")
    assert holds_votes((32, 16, 2), (16, 2, 43, 4), "cpu")


def test_nothing_as_large_as_the_votes_is_compiled():
    compiled = jax.jit(pose_gradients(iterations=10)).lower(*shapes(*LARGE)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 32 * 512 * 43 * 4 / 2


def test_xla_keeps_a_stored_function_apart():
    stored = fusion.stored(jnp.square)
    assert " call(" in jax.jit(lambda x: stored(x) + 1).lower(np.ones(3)).compile().as_text()
