"""`train.ema` and `train.clip_norm`."""

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import capsjax
from capsjax import CapsjaxError
from capsjax.models import Blueprint
from capsjax.recipe.averaging import Averaging
from capsjax.recipe.own_parts import OwnParts
from capsjax.recipe.resolving import resolve
from capsjax.runs.metrics import read_metrics
from capsjax.tasks.calibration import Calibration
from tests.tiny import shapes, tiny_config
from tests.training.runs import assert_identical, latest

NORM = Blueprint(lambda rngs: nnx.BatchNorm(2, momentum=0.75, rngs=rngs))  # 3 steps old


def averages(decay, values):
    """After each step, when every weight takes these values in turn from a start at 1000."""
    averaging = Averaging.of(NORM, ["scale"], decay)

    def advance(average, inputs):
        average = averaging.update(average, dict.fromkeys(NORM.shapes, inputs[1]), inputs[0])
        return average, average

    start = averaging.init(dict.fromkeys(NORM.shapes, jnp.float32(1000)))
    return jax.lax.scan(advance, start, (jnp.arange(len(values)), jnp.float32(values)))[1]


def test_the_average_forgets_the_start_and_then_ages_up_to_its_decay():
    steps = np.arange(400)
    found = averages(0.9, steps)
    assert found.keys() == {"scale", "mean", "var"}
    ages = {name: steps - np.asarray(x) for name, x in found.items()}
    np.testing.assert_allclose(ages["scale"][[0, 10, 50, -1]], [0, 1, 5, 9], atol=1e-3)
    np.testing.assert_allclose(ages["mean"][[0, 10, -1]], [0, 0, 9 - 3], atol=1e-3)


def test_a_frozen_statistic_stays_exactly_what_it_is():
    np.testing.assert_array_equal(averages(0.99, [0.1234567] * 200)["var"], np.float32(0.1234567))


def test_weights_that_would_round_the_average_away_are_refused():
    half = Blueprint(lambda rngs: nnx.Linear(2, 2, param_dtype=jnp.bfloat16, rngs=rngs))
    with pytest.raises(CapsjaxError, match="kernel is bfloat16"):
        Averaging.of(half, ["kernel"], 0.99)


@pytest.mark.parametrize("own", [None, optax.sgd(0.01)], ids=["the config's", "own"])
@pytest.mark.parametrize(("limit", "share"), [(1.0, 0.2), (6.0, 1.0)])
def test_clipping_shortens_all_gradients_together(own, limit, share):
    changes = {"train.optimizer": "sgd", "train.weight_decay": 0.0, "train.clip_norm": limit}
    optimizer = resolve(tiny_config(changes=changes), NORM, 9, OwnParts(optimizer=own)).optimizer
    gradients = {"scale": jnp.array([3.0, 0.0]), "bias": jnp.array([0.0, 4.0])}
    updates, _ = optimizer.update(gradients, optimizer.init(gradients), gradients, value=1.0)
    for name, gradient in gradients.items():
        np.testing.assert_allclose(updates[name], -0.01 * share * gradient, rtol=1e-6)


@pytest.mark.slow
def test_the_average_stands_for_the_run_and_leaves_training_alone(run, pictures, tmp_path):
    whole, parts, changes = tmp_path / "whole", tmp_path / "parts", {"train.ema": 0.99}
    summary = capsjax.train(tiny_config(pictures, changes), whole)
    for steps in (13, None):
        capsjax.train(tiny_config(pictures, changes | {"train.max_steps": steps}), parts)
    assert_identical(parts, whole)
    with pytest.raises(CapsjaxError, match=r"differs in train\.ema"):
        capsjax.train(tiny_config(pictures), whole)

    averaged, plain = latest(whole), latest(run)
    for name, x in plain.weights.items():
        np.testing.assert_allclose(averaged.optimizer[f"unaveraged/{name}"], x, atol=1e-4)
    name = "head/classes/layer/weights"
    assert np.abs(averaged.weights[name] - plain.weights[name]).max() > 1e-3

    model = capsjax.load(whole)
    validation = model.split("validation")
    scores = model.predict(validation.images[:]).scores
    (line,) = (x for x in read_metrics(whole) if x["step"] == summary["checkpoint"])
    loss = capsjax.losses.margin_loss(scores, validation.labels).mean()
    assert line["validation_loss"] == pytest.approx(float(loss), rel=1e-3)
    fitted = Calibration.fit(scores, validation.labels)
    np.testing.assert_allclose(model.probabilities(scores), fitted(scores), atol=1e-3)
    assert model.evaluate().accuracy == summary["test_accuracy"]
    capsjax.export(model, path := tmp_path / "model.jaxexport")
    images, exported = shapes(2)[0], jax.export.deserialize(bytearray(path.read_bytes()))
    np.testing.assert_allclose(exported.call(images), model.predict(images).scores, atol=1e-5)


@pytest.mark.slow
def test_a_run_that_ends_within_an_epoch_scores_its_average(pictures, tmp_path, monkeypatch):
    monkeypatch.setenv("CAPSJAX_DATA_ON_DEVICE", "1")
    changes = {"train.ema": 0.99, "train.max_steps": 8, "train.accumulate": 2}
    capsjax.train(tiny_config(pictures, changes | {"train.clip_norm": 0.1}), tmp_path)
    model = capsjax.load(tmp_path)
    validation = model.split("validation")
    scores = model.predict(validation.images[:]).scores
    fitted = Calibration.fit(scores, validation.labels)
    np.testing.assert_allclose(model.probabilities(scores), fitted(scores), atol=1e-3)
