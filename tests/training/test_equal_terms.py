"""A user's routing gets the scaling, the first weights and the count of FLOPs that ours get."""

import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import capsjax
from benchmarks.own_routing import manuals_code
from capsjax import layers, routing
from capsjax.layers.methods import find_method
from capsjax.recipe.relevance import warn_of_unscaled_votes
from capsjax.runs.metrics import read_metrics
from capsjax.training.flops import multiply_adds, traced_multiply_adds
from tests.models.test_networks import record
from tests.own_routings import FixedRouting
from tests.routing.cases import assert_close, case
from tests.tiny import shapes, tiny_config

MANUALS = "manuals_mine:MyDynamicRouting"
UNSCALED = "tests.own_routings:FixedRouting"


@pytest.fixture(scope="module", autouse=True)
def _manuals_module(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    (folder / "manuals_mine.py").write_text(manuals_code())
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield
    sys.modules.pop("manuals_mine", None)


@pytest.mark.slow
def test_the_manuals_layers_start_and_are_scaled_as_ours():
    poses = routing.squash(np.random.default_rng(0).standard_normal((2, 3, 4, 5, 4), np.float32))

    def computed(name):
        rngs = nnx.Rngs(0)
        hidden = layers.ConvCapsules(name, 5, 4, 6, 8, window=2, rngs=rngs)
        last = layers.ClassCapsules(name, (2, 3, 6), 8, 2, 7, scale_votes=True, rngs=rngs)
        return nnx.state((hidden, last)), last(hidden(poses).poses)

    assert_close(*(jax.jit(computed, static_argnums=0)(x) for x in (MANUALS, "dynamic")), 1e-6)


def test_a_subclass_that_hands_its_keywords_on_is_treated_alike():
    class Extended(find_method(MANUALS).layer):
        def __init__(self, *sizes, **options):
            super().__init__(*sizes, **options)

    class Unaware(FixedRouting):
        def __init__(self, *sizes, **options):
            super().__init__(*sizes, **options)

    assert find_method(Extended).hidden_options == find_method("dynamic").hidden_options
    assert find_method(Unaware).hidden_options == {}


@pytest.mark.slow
def test_the_manuals_routing_trains_as_ours_does(tmp_path):
    def losses(name, folder):
        changes = {"model.routing": name, "model.depth": 2, "model.scale_votes": True}
        capsjax.train(tiny_config("", changes | {"train.max_steps": 6}), folder, data=shapes(8))
        return [line["loss"] for line in read_metrics(folder)]

    mine, ours = losses(MANUALS, tmp_path / "mine"), losses("dynamic", tmp_path / "ours")
    np.testing.assert_allclose(mine, ours, rtol=1e-3)


class OwnHeinsen(layers.HeinsenRouting):
    pass


class Activated(FixedRouting):
    primary = "activated"


@pytest.mark.parametrize(
    "name", [UNSCALED, MANUALS, f"{__name__}:OwnHeinsen", f"{__name__}:Activated"]
)
def test_a_routing_that_goes_unscaled_is_told_so(name, caplog):
    warn_of_unscaled_votes(tiny_config("", {"model.routing": name}))
    assert ("init_vote_weights" in caplog.text) == (name == UNSCALED)


class Bare(FixedRouting):
    def __init__(self, *sizes, rngs):
        ours = FixedRouting(*sizes, rngs=rngs)
        self.weights, self.logits = ours.weights[...], ours.logits[...]
        self.dropout = nnx.Dropout(0.1, rngs=rngs)  # its keys are variables, but no weights


class Misnamed(FixedRouting):
    def __init__(self, *sizes, rngs):
        super().__init__(*sizes, rngs=rngs)
        self.kernel = nnx.Param(self.weights[...])


@pytest.mark.parametrize(
    ("name", "optimizer", "message"),
    [("Bare", "adamw", "Bare would not be trained"), ("Misnamed", "muon", "Misnamed.kernel")],
)
def test_weights_that_would_train_unlike_ours_are_refused(tmp_path, name, optimizer, message):
    config = tiny_config("", {"model.routing": f"{__name__}:{name}", "train.optimizer": optimizer})
    with pytest.raises(capsjax.CapsjaxError, match=message):
        capsjax.train(config, tmp_path, data=shapes(8))


@pytest.mark.slow
def test_a_new_run_warns_though_its_recipes_scaling_has_been_dropped(tmp_path, caplog):
    config = capsjax.load_config("quickstart")
    config.model.update(routing=UNSCALED, width=1, capsules=2)
    config.train.update(max_steps=1, batch_size=8, optimizer="adamw")
    capsjax.train(config, tmp_path, data=shapes(8))
    assert "neither model.scale_votes" in caplog.text


@pytest.mark.parametrize(
    "changes", [{}, {"model.depth": 3, "model.iterations": 2, "train.dtype": "bfloat16"}]
)
def test_the_manuals_routing_has_our_flops(changes):
    mine, ours = (
        multiply_adds(record("quickstart", changes | {"model.routing": name}))
        for name in (MANUALS, "dynamic")
    )
    assert mine == ours


def test_both_routings_are_charged_for_a_readout():
    def flops(name):
        built = record("quickstart", {"model.routing": name})
        targets = dataclasses.replace(built.targets, task="regression", outputs=(500,))
        return multiply_adds(dataclasses.replace(built, targets=targets))

    assert flops(MANUALS) == flops("dynamic")


def agreement(u, w, v):
    """A namesake of ours."""
    return u[..., :3] @ v


def in_a_loop(u, w, v):
    def step(_, v):
        return routing.weighted_sum(u, w, routing.agreement(u, w, v))

    return jax.lax.fori_loop(0, 3, step, routing.uniform_routing(u, w).poses)


def with_changing_poses(u, w, v):
    return jax.lax.fori_loop(0, 3, lambda _, u: u * routing.agreement(u, w, v)[..., :1], u)


VOTES = 2 * 7 * 3 * 5  # of poses with 4 components


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (in_a_loop, VOTES * (4 + 7)),
        (with_changing_poses, 3 * VOTES * (4 + 1)),
        (lambda u, w, v: [routing.agreement(u, x, v) for x in (w, w**2)], 2 * VOTES * (4 + 1)),
        (
            lambda u, w, v: [routing.agreement(u.astype(jnp.bfloat16), w, v) for _ in range(2)],
            VOTES * (4 + 2),
        ),
        (jax.vmap(jax.jit(in_a_loop), (0, None, 0)), VOTES * (4 + 7)),
        (jax.jit(agreement), VOTES),
    ],
    ids=["loop", "other poses", "other weights", "casts", "vmap", "namesake"],
)
def test_votes_count_once_for_the_same_poses_and_weights(function, expected):
    u, _, w = case("dynamic")
    assert traced_multiply_adds(function, u, w, np.ones((2, 3, 5), np.float32)) == expected
