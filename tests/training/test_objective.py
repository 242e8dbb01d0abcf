"""Which loss a run trains on."""

import jax
import numpy as np
import pytest

from capsjax import losses
from capsjax.models import Output
from capsjax.training.objective import find_objective
from tests.tiny import tiny_config
from tests.training.test_step import BATCH, first_state, learner_for

SCORES, LABELS = np.float32([[0.6, 0.5, 0.1]]), np.array([0])


@pytest.mark.parametrize(
    ("step", "margin"), [(0, 0.2), (35, 0.55), (70, 0.9), (999, 0.9), (None, 0.9)]
)
def test_the_spread_margin_rises_over_ten_epochs(step, margin):
    found = find_objective("spread", steps_per_epoch=7)(Output(SCORES, SCORES), LABELS, step)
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

    def both(weights):
        preprocessing = learner.preprocessing
        images = preprocessing.standardize(preprocessing.pixels(BATCH.images))
        return learner.evaluate(weights, BATCH)[0], learner.blueprint.network(weights)(images)

    found, output = jax.jit(both)(first_state(learner).weights)
    known = {
        "margin": losses.margin_loss(output.scores, BATCH.labels),
        "spread": losses.spread_loss(output.scores, BATCH.labels),
        "cross_entropy": losses.cross_entropy(output.logits, BATCH.labels),
    }
    assert [name for name, x in known.items() if np.allclose(found, x)] == [expected]


def test_in_training_the_decoder_draws_the_label_and_not_the_prediction(monkeypatch):
    learner, seen = learner_for(tiny_config(changes={"model.decoder": True})), []
    network = type(learner.blueprint.abstract)
    reconstruct = network.reconstruct
    monkeypatch.setattr(network, "reconstruct", lambda *x: seen.append(x[2]) or reconstruct(*x))
    state = jax.eval_shape(learner.init, 0)
    jax.eval_shape(learner.step, state, BATCH)
    jax.eval_shape(learner.evaluate, state.weights, BATCH)
    assert [getattr(labels, "shape", None) for labels in seen] == [BATCH.labels.shape, None]
