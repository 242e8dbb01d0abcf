"""The two roles of a routing layer, the table of methods, and a user's own routing."""

import sys
from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx

from capsjax import layers, routing
from capsjax.errors import CapsjaxError
from capsjax.layers import ClassCapsules, ConvCapsules
from capsjax.layers.description import Sizes
from capsjax.layers.methods import METHODS, find_method
from capsjax.routing.vb import vb_map_routing
from tests.interpreter import interpret
from tests.own_routings import FixedRouting
from tests.routing.cases import case


class Bare(FixedRouting):
    def __init__(self, in_capsules, in_dim, out_capsules, out_dim, *, rngs):
        super().__init__(in_capsules, in_dim, out_capsules, out_dim, rngs=rngs)


def hidden(method, **options):
    return ConvCapsules(
        method, 3, 4, 2, 4, window=3, stride=2, padding=1, options=options, rngs=nnx.Rngs(0)
    )


def final(method, **options):
    return ClassCapsules(method, (3, 4, 2), 4, 5, 4, options=options, rngs=nnx.Rngs(0))


def abstract(role, method, **options):
    return nnx.eval_shape(lambda: role(method, **options)).layer


@pytest.mark.parametrize("name", [*METHODS, FixedRouting])
def test_layers_stack_for_a_batch_of_any_size(name):
    def run(poses):
        stack = [hidden(name), final(name)]
        for layer in stack:
            layer.eval()  # as for export
        first = stack[0](poses)
        return first, stack[1](first.poses, first.activations)

    (batch,) = jax.export.symbolic_shape("batch")
    first, last = jax.eval_shape(run, jax.ShapeDtypeStruct((batch, 6, 7, 3, 4), np.float32))
    assert [x.shape[1:] for x in first] == [(3, 4, 2, 4), (3, 4, 2), (3, 4, 27, 2)]
    assert (last.activations.shape, last.couplings.shape) == ((batch, 5), (batch, 24, 5))
    assert last.poses is None if name == "self" else last.poses.shape == (batch, 5, 4)


def test_each_role_has_its_own_defaults():
    assert abstract(hidden, "modified").squash is routing.squash
    assert abstract(final, "modified").squash is routing.exp_squash
    assert abstract(final, "modified", squash="squash").squash is routing.squash
    assert abstract(hidden, "heinsen").normalize
    heinsen = abstract(final, "heinsen", normalize=True)
    assert (heinsen.normalize, heinsen.squash) == (False, routing.squash)
    first, last = (abstract(role, "prototype", residual=True) for role in (hidden, final))
    assert (first.activation, first.residual) == ("mean", True)
    assert (last.activation, last.residual) == ("softmax", False)


def test_gain_scales_the_votes_and_the_first_lengths_do_not_depend_on_the_sizes():
    @partial(jax.jit, static_argnums=(1, 2))
    def lengths(poses, outputs, gain):
        layer = layers.ModifiedRouting(*poses.shape, outputs, 16, gain=gain, rngs=nnx.Rngs(0))
        return layer(poses).activations, routing.modified_routing(poses, layer.weights[...])[1]

    for inputs, outputs, gain in [(2048, 43, 1.0), (16, 10, 8.0)]:
        poses = np.full((inputs, 4), 0.5, np.float32)
        found, without = jax.device_get(lengths(poses, outputs, gain))
        assert np.mean(found) == pytest.approx(0.1, rel=0.3)
        assert np.mean(found) == pytest.approx(gain * np.mean(without), rel=0.1)


def test_in_vb_a_childs_couplings_sum_to_one_over_all_windows_that_hold_it():
    poses, _, _ = case("vb", (1, 3, 2), (2, 4, 3, 4))
    _, _, weights = case("vb", (), (8, 4, 3, 4))
    out = interpret(partial(vb_map_routing, window=routing.Window(2), iterations=2))(poses, weights)
    upper, lower = np.asarray(out.couplings).sum(-1).reshape(2, 2, 2, 2)
    np.testing.assert_allclose([upper[0], upper[1] + lower[0], lower[1]], 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("modified", {"gian": 2}, "Did you mean 'gain'"),
        ("modified", {"gain": "8"}, "gain must be a number above 0"),
        ("modified", {"reading": "nrom"}, "Did you mean 'norm'"),
        ("dynamic", {"squash": "expsquash"}, "Did you mean 'exp_squash'"),
        ("dynamic", {"stop_gradient": "false"}, "True or False"),
        ("uniform", {"shared": "false"}, "True or False"),
        ("dynamic", {"dtype": "bfloat16"}, "Unknown dynamic routing option 'dtype'"),
        ("em", {"iterations": 0}, "at least 1"),
        ("prototype", {"iterations": 3}, "one pass"),
        ("prototype", {"activation": ["mean"]}, "Unknown activation"),
        ("self", {"gain": 2}, "Unknown self routing option 'gain'"),
        (Bare, {"gain": 2}, "has no options"),
        (FixedRouting, {"scal": 2}, "Did you mean 'scale'"),
        ("dinamic", {}, "Did you mean 'dynamic'"),
        ("no_such_module_here:Layer", {}, "no module named 'no_such_module_here'"),
        ("capsjax.layers:EMRoutin", {}, "Did you mean 'EMRouting'"),
        ("mine.py:Layer", {}, "write module:Class"),
        ("capsjax.routing:squash", {}, "subclass of flax.nnx.Module"),
        ("capsjax.layers:Conv", {}, "Cannot build Conv"),
    ],
)
def test_a_bad_name_or_option_gets_one_clear_line(name, options, words):
    with pytest.raises(CapsjaxError, match=words) as error:
        abstract(hidden, name, **options)
    assert "\n" not in str(error.value)


def test_impossible_layers_are_refused():
    def run(build, shape):
        jax.eval_shape(lambda x: build(nnx.Rngs(0))(x), np.zeros(shape, np.float32))

    with pytest.raises(CapsjaxError, match="no poses for a decoder"):
        run(lambda r: ClassCapsules("self", (1, 1, 2), 4, 5, 4, needs_poses=True, rngs=r), ())
    with pytest.raises(CapsjaxError, match="same square"):
        run(lambda r: layers.EMRouting(3, 8, 2, 16, rngs=r), ())
    with pytest.raises(CapsjaxError, match="at least 3x3"):
        run(lambda r: ConvCapsules("self", 3, 4, 2, 4, window=3, rngs=r), (1, 2, 5, 3, 4))
    with pytest.raises(CapsjaxError, match="height, width, types"):
        run(lambda _: final("uniform"), (1, 4, 3, 2, 4))

    class NoTuple(FixedRouting):
        def __call__(self, poses, activations=None):
            return super().__call__(poses).poses

    with pytest.raises(CapsjaxError, match="NoTuple must return"):
        run(lambda _: final(NoTuple), (1, 3, 4, 2, 4))


def test_a_users_class_is_found_in_the_current_directory(tmp_path, monkeypatch):
    (tmp_path / "routing_of_mine.py").write_text(
        "from tests.own_routings import FixedRouting\n"
        "class Mine(FixedRouting):\n"
        "    loss, window = 'spread', 1\n"
        "class Odd(FixedRouting):\n"
        "    loss = 'sprad'\n"
    )
    monkeypatch.chdir(tmp_path)
    search_path = list(sys.path)
    method = find_method("routing_of_mine:Mine")
    assert sys.path == search_path
    assert (method.loss, method.window, method.primary) == ("spread", 1, "squashed")
    assert method.multiply_adds is None
    with pytest.raises(CapsjaxError, match="Did you mean 'spread'"):
        find_method("routing_of_mine:Odd")


def test_a_subclass_inherits_the_traits_of_its_method():
    class Mine(layers.EMRouting):
        iterations = 2

    assert find_method(layers.EMRouting) is METHODS["em"]
    assert (find_method(Mine).matrix_poses, find_method(Mine).primary) == (True, "activated")
    assert abstract(hidden, Mine).iterations == 2


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dynamic", 1_474_560 + 5 * 184_320),
        ("modified", 1_474_560 + 3 * 184_320 + 2 * 160),
        ("uniform", 1_474_560 + 184_320),
        ("attention", 1_474_560 + 2 * 184_320),
        ("self", 1_474_560 + 184_320 + 9 * 11_520),
        ("prototype", 147_456 + 2 * 184_320 + 2_560),
        ("heinsen", 9_216 + 3 * 80 * 1_168),
        *((name, (4 + 8) * 184_320) for name in ("em", "vb")),
    ],
)
def test_multiply_adds_count_the_equations(name, expected):
    assert METHODS[name].multiply_adds(abstract(hidden, name), Sizes(1152, 8, 10, 16)) == expected


@pytest.mark.parametrize("windowed", [False, True])
def test_vb_biases_get_no_rounding_error_for_adam_to_follow(windowed):
    layer = hidden("vb") if windowed else final("vb")
    poses = np.random.default_rng(0).normal(size=(8, 3, 4, 3 if windowed else 2, 4)).astype("f")

    def slopes():
        graph, parameters, statistics = nnx.split(layer, nnx.Param, ...)

        def total(parameters):
            return (
                nnx.merge(graph, parameters, statistics, copy=True)(poses).activations ** 3
            ).sum()

        return interpret(jax.grad(total))(parameters)["layer"]["weights"]

    weights = slopes()
    assert not np.any([weights["cost_bias"][...], weights["activation_bias"][...]])
    assert np.any(weights["transforms"][...])
    layer.eval()
    assert np.all(slopes()["activation_bias"][...] > 0)


def test_an_em_output_without_inputs_starts_at_init_activation():
    layer = layers.EMRouting(3, 4, 2, 4, init_activation=0.02, lambda_final=0.3, rngs=nnx.Rngs(0))
    out = interpret(layer)(np.ones((1, 3, 4), "f"), np.zeros((1, 3), "f"))
    np.testing.assert_allclose(out.activations, 0.02, rtol=1e-4)
