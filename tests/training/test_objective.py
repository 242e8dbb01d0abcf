"""Which loss a run trains on."""

import jax
import numpy as np
import pytest

from capsjax import losses
from capsjax.models import Output
from capsjax.models.decoder import Decoder
from capsjax.recipe.objectives import built_in_loss
from capsjax.recipe.own_parts import OwnParts
from capsjax.recipe.resolving import resolve
from capsjax.tasks import Task
from tests.tiny import tiny_config
from tests.training.test_step import BATCH, learner_for

SCORES, LABELS = np.float32([[0.6, 0.5, 0.1]]), np.array([0])


@pytest.mark.parametrize(
    ("step", "margin"), [(0, 0.2), (35, 0.55), (70, 0.9), (999, 0.9), (None, 0.9)]
)
def test_the_spread_margin_rises_over_ten_epochs(step, margin):
    found = built_in_loss("spread", steps_per_epoch=7)(Output(SCORES, SCORES), LABELS, step)
    expected = max(margin - 0.1, 0) ** 2 + max(margin - 0.5, 0) ** 2
    np.testing.assert_allclose(found, [expected], rtol=1e-5)


@pytest.mark.parametrize(
    ("routing", "chosen", "expected"),
    [
        ("modified", None, "margin"),
        ("modified", "spread", "spread"),
        ("modified", "cross_entropy", "cross_entropy"),
        ("pooling", None, "cross_entropy"),
        ("pooling", "margin", "margin"),
    ],
)
def test_the_config_or_else_the_routing_chooses_it(routing, chosen, expected):
    learner = learner_for(tiny_config(changes={"model.routing": routing, "train.loss": chosen}))

    random = np.random.default_rng(0)
    weights = {name: random.normal(0, 0.3, x.shape) for name, x in learner.blueprint.shapes.items()}
    weights |= {name: 1 + abs(x) for name, x in weights.items() if name.endswith("var")}

    def both(weights):
        preprocessing = learner.preprocessing
        images = preprocessing.standardize(preprocessing.pixels(BATCH.inputs))
        return learner.losses_and_scores(weights, BATCH)[0], learner.blueprint.network(weights)(
            images
        )

    found, output = jax.jit(both)(weights)
    known = {
        "margin": losses.margin_loss(output.scores, BATCH.targets),
        "spread": losses.spread_loss(output.scores, BATCH.targets),
        "cross_entropy": losses.cross_entropy(output.logits, BATCH.targets),
    }
    assert [name for name, x in known.items() if np.allclose(found, x)] == [expected]


def test_the_decoder_draws_the_label_in_training_and_the_prediction_otherwise(monkeypatch):
    class Last(Task):
        def predict(self, scores):
            return np.full(len(scores), 2)

    config = tiny_config(changes={"model.decoder": True})
    learner, seen = learner_for(config), []
    learner.recipe = resolve(config, learner.blueprint, 10, OwnParts(task=Last()))
    draw = Decoder.draw
    monkeypatch.setattr(Decoder, "draw", lambda *x: seen.append(x[2]) or draw(*x))
    state = jax.eval_shape(learner.init, 0)
    jax.eval_shape(lambda state: learner.step(state, BATCH), state)
    jax.eval_shape(lambda weights: learner.losses_and_scores(weights, BATCH), state.weights)
    np.testing.assert_equal(seen, [BATCH.targets, np.full(8, 2)])
