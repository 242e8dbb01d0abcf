"""Each fast form against its plain equations, and the memory that it saves."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from capsjax import routing
from capsjax.routing import chunks, votes
from capsjax.routing.heinsen import heinsen_map_routing
from capsjax.routing.prototype import prototype_map_routing
from tests.routing import oracles
from tests.routing.cases import assert_close, case, function


def values_and_gradients(route, arguments):
    def total(*arguments):
        out = tuple(route(*arguments))
        return sum(jnp.sin(x).sum() for x in out), out

    return jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))(*arguments)


@pytest.mark.parametrize(
    ("name", "oracle", "options", "group"),
    [
        ("modified", oracles.modified, {"iterations": 4}, 1),
        ("modified", oracles.modified, {"reading": "sum"}, 1),
        ("prototype", oracles.prototype, {}, 1),
        ("heinsen", oracles.heinsen, {"iterations": 3}, 2),
        ("self", oracles.self_routing, {}, 2),
        ("attention", oracles.attention, {}, 1),
        ("em", oracles.em, {"iterations": 2}, 1),
    ],
)
def test_values_and_gradients_match_the_equations(name, oracle, options, group, monkeypatch):
    monkeypatch.setattr(votes, "_group_size", lambda *_: group)
    monkeypatch.setattr(chunks, "_chunk_size", lambda *_: group)
    arguments = case(name, (4,), (6, 4, 3, 5), np.float64)
    with jax.enable_x64():
        found = values_and_gradients(
            lambda u, a, w: function(name)(u, w, activations=a, **options), arguments
        )
        plain = jax.vmap(partial(oracle, **options), (0, 0, None))
        assert_close(found, values_and_gradients(plain, arguments), 1e-8)


def test_vb_matches_the_equations_for_poses_of_odd_side(monkeypatch):
    monkeypatch.setattr(votes, "_group_size", lambda *_: 3)
    u, a, w = case("vb", (), (6, 9, 4, 9), np.float64)
    with jax.enable_x64():
        found = jax.jit(partial(routing.vb_routing, iterations=2))(u, w, activations=a)
        assert_close(found, jax.jit(partial(oracles.vb, iterations=2))(u, a, w), 1e-9)


@pytest.mark.parametrize(("activation", "residual"), [("mean", True), ("softmax", False)])
def test_prototype_routing_matches_plain_loops(activation, residual):
    u, a, w = case("prototype", (), (3, 5, 3, 5))
    route = jax.jit(partial(routing.prototype_routing, activation=activation, residual=residual))
    expected = oracles.prototype_loops(u, a, w, activation, u if residual else None)
    assert_close(route(u, w, activations=a), expected)


def test_prototype_windows_match_plain_loops_with_the_centre_as_residual():
    u, a, w = case("prototype", (1, 4, 6), (2, 5, 2, 5))
    route = jax.jit(partial(prototype_map_routing, window=routing.Window(3, 2, 1)))
    out = jax.device_get(route(u, w, activations=a))
    assert out.couplings.shape == (1, 2, 3, 18, 2)
    np.testing.assert_allclose(out.couplings.sum(-1), 1, rtol=1e-5)
    for y, x in np.ndindex(2, 3):
        seen = (0, slice(max(2 * y - 1, 0), 2 * y + 2), slice(max(2 * x - 1, 0), 2 * x + 2))
        expected = oracles.prototype_loops(
            u[seen].reshape(-1, 5), a[seen].ravel(), w, residual=u[0, 2 * y, 2 * x]
        )
        assert_close((out.poses[0, y, x], out.activations[0, y, x]), expected[:2])
    assert_close(out.couplings[0, y, x], expected[2])  # the last window holds no padding


def test_heinsen_windows_match_routing_the_gathered_inputs(monkeypatch):
    monkeypatch.setattr(chunks, "_chunk_size", lambda *_: 2)
    window = routing.Window(2, 2, 1)
    poses, _, _ = case("heinsen", (4, 3, 5), (2, 4, 3, 5))
    _, _, weights = case("heinsen", (), (8, 4, 3, 5))

    @jax.jit
    def both(poses):
        plain = partial(oracles.heinsen, a=None, w=weights, iterations=2)
        expected = jax.vmap(jax.vmap(jax.vmap(plain)))(window.gather(poses))
        return heinsen_map_routing(poses, weights, window), expected

    assert_close(*both(poses))


def test_heinsen_couplings_survive_scores_whose_sigmoids_underflow():
    u, a, w = case("heinsen", ())
    w = w._replace(score_bias=w.score_bias - 200)
    expected = jax.jit(partial(oracles.heinsen, iterations=2))(u, a, w)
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
