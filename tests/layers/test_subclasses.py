"""A user's routing computes what its own code says, whatever it inherits."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

import capsjax
from capsjax import CapsjaxError, layers, routing
from capsjax.layers.methods import find_method
from capsjax.models import Output
from capsjax.recipe.defaults import defaults_of
from capsjax.recipe.own_parts import OwnParts
from capsjax.recipe.relevance import warn_of_unscaled_votes
from tests.interpreter import interpret
from tests.models.test_networks import record
from tests.own_routings import FixedRouting

POSES = np.random.default_rng(0).normal(size=(2, 3, 3, 2, 4)).astype(np.float32)


class Silencing:
    def __call__(self, poses, activations=None):
        out = super().__call__(poses, activations)
        return out._replace(poses=0 * out.poses)


class SilentHeinsen(Silencing, layers.HeinsenRouting):
    pass


class Forwarding(layers.EMRouting):
    def __init__(self, *sizes, **options):
        super().__init__(*sizes, **options)


class Swallowing(FixedRouting):
    def __init__(self, *sizes, rngs, **_):
        super().__init__(*sizes, rngs=rngs)


class NamedKernel(FixedRouting):
    def __init__(self, *sizes, rngs):
        super().__init__(*sizes, rngs=rngs)
        self.kernel = nnx.Param(self.weights[...])


class NestedKernel(FixedRouting):
    def __init__(self, *sizes, rngs):
        super().__init__(*sizes, rngs=rngs)
        self.mixing = nnx.Conv(2, 2, (3, 3), rngs=rngs)
        self.votes = nnx.Einsum("bid,idoe->bioe", sizes, rngs=rngs)


def hidden_poses(method):
    def run(poses):
        return layers.ConvCapsules(method, 2, 4, 2, 4, window=3, rngs=nnx.Rngs(0))(poses).poses

    return jax.jit(run)(POSES)


def new_run(kind):
    changes = {"model.routing": f"{__name__}:{kind.__name__}", "model.depth": 2, "model.width": 1}
    built = record("quickstart", changes | {"model.convolution": "lax"})
    return dataclasses.replace(built, resolved=defaults_of(built.config))


def earlier_run(kind):
    run = new_run(kind)
    resolved = {key: x for key, x in run.resolved.items() if key != "lenient_routing"}
    return dataclasses.replace(run, resolved=resolved)


@pytest.mark.parametrize("base", ["heinsen", "prototype", "vb"])
def test_a_hidden_layer_runs_the_overriding_call(base):
    class Mine(Silencing, find_method(base).layer):
        pass

    assert not np.any(hidden_poses(Mine))


def test_route_map_serves_a_class_that_leaves_the_call_alone_or_defines_both():
    class Untouched(layers.VBRouting):
        pass

    class Both(Silencing, layers.VBRouting):
        route_map = layers.VBRouting.route_map

    assert find_method(Untouched).routes_maps
    assert find_method(Both).routes_maps


@pytest.mark.parametrize("kind", [Forwarding, Swallowing])
def test_votes_are_not_scaled_for_a_class_that_merely_takes_any_keyword(kind, caplog):
    run = new_run(kind)
    assert run.config.model.scale_votes
    assert run.blueprint().abstract.head.classes.gain == 1
    warn_of_unscaled_votes(run.config)
    assert ("neither model.scale_votes" in caplog.text) == (kind is Swallowing)


@pytest.mark.parametrize("name", ["NamedKernel.kernel", "NestedKernel.votes.kernel"])
def test_muon_refuses_vote_weights_that_it_would_take_for_a_convolution_s(name, tmp_path):
    changes = {"model.routing": f"{__name__}:{name.partition('.')[0]}", "train.optimizer": "muon"}
    data = np.arange(8 * 64, dtype=np.float32).reshape(8, 8, 8, 1), np.arange(8) % 2
    with pytest.raises(CapsjaxError, match=f"take {name} for a convolution's"):
        capsjax.train(changes, tmp_path, data=data)
    assert not (tmp_path / "config.json").exists()


def test_an_earlier_run_keeps_the_network_that_it_trained():
    assert not new_run(SilentHeinsen).blueprint().abstract.head.hidden[0].routing.routes_maps
    assert earlier_run(SilentHeinsen).blueprint().abstract.head.hidden[0].routing.routes_maps
    gain = earlier_run(Swallowing).blueprint().abstract.head.classes.gain
    assert gain == pytest.approx(12.8 * 10 / (4 * 4 * 8))


class Stacked(nnx.Module):
    def __init__(self, spec, rngs):
        self.hidden = layers.ConvCapsules(SilentHeinsen, 2, 4, 2, 4, window=3, rngs=rngs)
        self.classes = layers.ClassCapsules("em", (1, 1, 2), 4, 10, 4, rngs=rngs)

    def __call__(self, images):
        return Output(*[images[:, 0, :10, 0]] * 2)


@pytest.mark.parametrize(
    ("version", "routes_maps", "lambda_final"), [(1, True, 0.01), (3, False, 0.3)]
)
def test_a_run_of_an_own_network_keeps_its_layers(version, routes_maps, lambda_final):
    run = dataclasses.replace(record("quickstart", {}), first_format=version)
    network = run.blueprint(OwnParts(Stacked)).abstract
    assert network.hidden.routes_maps == routes_maps
    assert network.classes.layer.lambda_final == lambda_final
    assert nnx.eval_shape(lambda: Stacked(None, nnx.Rngs(0))).classes.layer.lambda_final == 0.3


def test_scaling_keeps_the_first_output_of_a_class_with_its_own_init_length():
    class Long(layers.UniformRouting):
        def __init__(self, *sizes, rngs, init_length=0.7):
            super().__init__(*sizes, rngs=rngs, init_length=init_length)

    def scores(scale_votes):
        sizes = ((3, 3, 2), 4, 5, 4)
        layer = layers.ClassCapsules(Long, *sizes, scale_votes=scale_votes, rngs=nnx.Rngs(0))
        return interpret(layer)(POSES).activations

    np.testing.assert_allclose(scores(True), scores(False), rtol=1e-4)


def test_a_subclass_that_adds_init_length_starts_its_hidden_layers_as_ours():
    class Mine(layers.SelfRouting):
        def __init__(self, *sizes, rngs, init_length=0.1):
            self.weights = routing.init_vote_weights(rngs.params(), *sizes, length=init_length)

    assert find_method(Mine).hidden_options == {"init_length": 2.0}
