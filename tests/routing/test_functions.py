"""Hand-worked cases, the faults that capsule codes are known for, and bad input."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from capsjax import routing
from capsjax.errors import CapsjaxError
from tests.interpreter import interpret
from tests.routing.cases import INITIALISERS, assert_close, case, function

SEEDED = settings(max_examples=20, deadline=None, derandomize=True, database=None)
SEEDS = st.integers(0, 2**32 - 1)
JITTED = {name: jax.jit(function(name)) for name in INITIALISERS}


def test_squash_works_on_each_capsule_alone():
    x = np.float32([[3, 4], [100, -7]])
    assert_close(jax.jit(routing.squash)(x)[0], np.float32([0.5769, 0.7692]))
    assert_close(jax.jit(routing.exp_squash)(x)[0], (1 - np.exp(-5)) * np.float32([0.6, 0.8]))


@pytest.mark.parametrize("squash", [routing.squash, routing.exp_squash])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_squash_is_finite_at_and_near_zero(squash, dtype):
    x = np.float32([[0, 0], [1e-20, 0], [1e-14, 1e-14], [1e6, 1e6]]).astype(dtype)
    value, gradient = jax.jit(jax.value_and_grad(lambda x: squash(x).sum()))(x)
    assert value.dtype == np.float32
    assert value == pytest.approx(2**0.5, rel=1e-3)
    assert np.isfinite(np.float32(gradient)).all()


@pytest.mark.parametrize("name", ["dynamic", "modified"])
def test_each_child_starts_with_equal_couplings_to_its_parents(name):
    u, _, w = case(name, (), (5, 4, 3, 2))
    first = interpret(partial(function(name), iterations=1, squash=routing.squash))(u, w)
    assert_close(first.couplings, np.full((5, 3), 1 / 3))
    assert_close(first, interpret(routing.uniform_routing)(u, w))


def test_stopping_gradients_keeps_the_outputs_and_the_full_gradient_is_right():
    u, _, w = case("dynamic", dtype=np.float64)

    def total(w, stop):
        return jnp.sin(routing.dynamic_routing(u, w, stop_gradient=stop).poses).sum()

    with jax.enable_x64():
        both = interpret(lambda w: [jax.value_and_grad(total)(w, stop) for stop in (False, True)])
        step = 1e-6 * np.random.default_rng(1).normal(size=w.shape)
        results = [both(x) for x in (w, w + step, w - step)]
    (value, full), (stopped_value, stopped) = results[0]
    assert stopped_value == pytest.approx(value)
    assert not np.allclose(full, stopped, atol=1e-4)
    assert results[1][0][0] - results[2][0][0] == pytest.approx(2 * np.vdot(full, step), rel=1e-5)


@pytest.mark.parametrize(
    "iterations", [1, *(pytest.param(count, marks=pytest.mark.slow) for count in (2, 4, 5))]
)
def test_em_gradients_are_finite_when_the_variance_collapses(iterations):
    """The contract test covers three iterations."""
    u, a, w = case("em", (3,))
    w = w._replace(transforms=w.transforms[[0] * 7])
    u[0], a[1, 1:], a[2] = u[0, 0], 0, 0  # identical votes, one live child, none

    def total(u, a, w):
        return sum(x.sum() for x in routing.em_routing(u, w, activations=a, iterations=iterations))

    gradients = jax.jit(jax.grad(total, (0, 1, 2)))(u, a, w)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients))


@pytest.mark.parametrize("name", INITIALISERS)
@SEEDED
@given(seed=SEEDS)
def test_an_example_scores_the_same_whatever_shares_its_batch(name, seed):
    u, a, w = case(name, (8,), seed=seed)
    others, _, _ = case(name, (8,), seed=seed + 1)
    others[3] = u[3]
    outputs = jax.device_get([JITTED[name](x, w, activations=a) for x in (u, others)])
    assert_close(*([x[3] for x in out] for out in outputs))


@pytest.mark.parametrize("name", INITIALISERS)
@SEEDED
@given(seed=SEEDS, order=st.permutations(range(7)))
def test_the_order_of_the_inputs_does_not_matter(name, seed, order):
    u, a, w = case(name, (8,), seed=seed)
    out = jax.device_get(JITTED[name](u, w, activations=a))
    shuffled = jax.tree.map(lambda x: x[order] if len(x) == 7 else x, w)
    found = JITTED[name](u[:, order], shuffled, activations=a[:, order])
    assert_close(found, out._replace(couplings=out.couplings[:, order]), 5e-3)


@SEEDED
@given(seed=SEEDS)
def test_modified_rounds_never_change_the_predicted_class(seed):
    u, _, w = case("modified", (8,), seed=seed)
    longest = np.linalg.norm(np.einsum("bid,idje->bje", u, w), axis=-1).argmax(-1)
    np.testing.assert_array_equal(np.argmax(JITTED["modified"](u, w).activations, -1), longest)


@pytest.mark.slow
@pytest.mark.parametrize("name", INITIALISERS)
def test_pmap_and_export_with_a_free_batch_change_no_value(name):
    # So large that a CPU splits the work.
    u, a, w = case(name, (256,), (512, 4, 17, 5) if name == "heinsen" else (3, 4, 80, 4))
    expected = interpret(function(name))(u, w, activations=a)

    def route(u, a):
        return tuple(function(name)(u, w, activations=a))

    free = jax.export.symbolic_args_specs((u, a), "batch, ...")
    assert_close(jax.jit(jax.export.export(jax.jit(route))(*free).call)(u, a), expected)
    halves = jax.pmap(route)(np.stack(np.split(u, 2)), np.stack(np.split(a, 2)))
    assert_close([np.concatenate(np.asarray(x)) for x in halves], expected)


@pytest.mark.parametrize("name", INITIALISERS)
@pytest.mark.parametrize("path", ["auto", "plain"])
def test_bfloat16_poses_are_accumulated_and_returned_in_float32(name, path):
    u, a, w = case(name)
    route = partial(function(name), weights=w, activations=a, path=path)
    traced = jax.make_jaxpr(route)(u.astype(jnp.bfloat16))
    assert [x.dtype for x in traced.out_avals] == [np.float32] * 3
    products = re.findall(r"preferred_element_type=(\w+)", str(traced))
    if (name, path) == ("dynamic", "auto"):
        products.remove("bfloat16")  # the votes, which it stores in the poses' type
    assert set(products) == {"float32"}


@pytest.mark.parametrize("name", INITIALISERS)
def test_wrong_shapes_get_an_error_that_names_the_axes(name):
    u, a, w = case(name)
    for poses, activations, words in [
        (u[..., :3], None, "in_dim"),
        (u[0, 0], None, r"\[..., inputs, in_dim\]"),
        (u, a[:, :6], r"activations must have axes \[..., inputs\]"),
        (u.astype(np.int32), None, "floating-point"),
    ]:
        with pytest.raises(CapsjaxError, match=words):
            function(name)(poses, w, activations=activations)
    with pytest.raises(CapsjaxError, match="weights must be"):
        function(name)(u, {"weights": w})


@pytest.mark.parametrize("name", ["dynamic", "modified", "heinsen", "em", "vb"])
@pytest.mark.parametrize("iterations", [0, 2.0, True])
def test_iterations_must_be_a_count(name, iterations):
    u, _, w = case(name)
    with pytest.raises(CapsjaxError, match="Python integer"):
        function(name)(u, w, iterations=iterations)


@pytest.mark.parametrize("geometry", [(3, 2, 1), (2, 3, 0)])
def test_windows_gather_cells_and_sum_over_their_overlaps(geometry):
    size, stride, padding = geometry
    window = routing.Window(*geometry)
    rows, columns = window.positions(5, 6)
    labels = np.arange((5 + 2 * padding) * (6 + 2 * padding) * 2.0).reshape(
        1, -1, 6 + 2 * padding, 2
    )
    cells = np.zeros((1, rows, columns, size * size * 2))
    for y, x in np.ndindex(rows, columns):
        cells[0, y, x] = labels[0, stride * y :, stride * x :][:size, :size].ravel()
    assert_close(jax.jit(routing.Window(size, stride).gather)(labels), cells)

    values = np.random.default_rng(0).normal(size=cells.shape)
    totals = np.bincount(cells.astype(int).ravel(), np.exp(values).ravel())
    assert_close(jax.jit(window.logsumexp)(values), np.log(totals[cells.astype(int)]))
