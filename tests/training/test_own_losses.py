"""What a user's loss may see, and what it may log."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest

import capsjax
from capsjax import CapsjaxError, analysis, losses
from capsjax.models import Output
from capsjax.recipe.objectives import Context, find_objective, with_task
from capsjax.runs.metrics import read_metrics
from capsjax.tasks import Task
from capsjax.training import Batch
from tests.tiny import shapes, tiny_config
from tests.training import own_parts
from tests.training.runs import assert_identical

SCORES, LABELS = np.full((4, 3), 0.5, "f"), np.zeros(4, int)


class Extended(NamedTuple):
    logits: jax.Array
    scores: jax.Array
    energy: jax.Array


class Network(own_parts.Network):
    def __call__(self, images):
        scores, logits, *_ = super().__call__(images)
        return Extended(logits, scores, jnp.square(logits).mean(-1))


def watching(output, labels, context):
    inputs, targets = context.batch
    logged = {"brightness": inputs.mean((1, 2, 3)), "same_labels": (targets == labels).all()}
    if context.step is not None:
        logged |= {"at": context.step, "drawn": jax.random.uniform(context.key)}
        logged |= {"at_first": jnp.where(context.step == 0, 1, jnp.nan)}
    return losses.cross_entropy(output.logits, labels), logged


class Penalised(Task):
    def loss(self, output, labels, default, context):
        values = default(output, labels)
        penalty = 100.0 if context.step is None else output.energy
        return values + penalty, {"plain": values, "energy": output.energy}


def grey(key, batch):
    return batch._replace(inputs=0.25 + 1e-4 * batch.inputs)


def scaled(output, labels, scale=2.0):
    return scale * output.scores[:, 0], {"scale": scale}


def stepping(output, labels, context):
    return output.scores[:, 0], {"at": -1 if context.step is None else context.step}


def called(task, name="margin"):
    context = Context(None, jax.random.key(0), Batch(SCORES, LABELS))
    return with_task(find_objective(name, 1), task)(
        None, Output(SCORES, SCORES), context.batch, context
    )


def test_a_loss_keeps_the_default_of_any_other_argument():
    values, logged = called(Task(), f"{__name__}:scaled")
    np.testing.assert_array_equal([*values, logged["scale"]], [1, 1, 1, 1, 2])


@pytest.mark.parametrize(
    ("logged", "words"),
    [
        (SCORES[:, 0], "only a dict to log"),
        ({"scores": SCORES}, "a number, or one for each example"),
        ({"note": "text"}, "a number, or one for each example"),
        ({"loss": 1}, "logs 'loss'"),
        ({"steps": 1}, "logs 'steps'"),
        ({"validation_auc": 1}, "logs 'validation_auc'"),
        ({"scale": 1}, "both log 'scale'"),
    ],
)
def test_what_cannot_be_logged_is_named(logged, words):
    task = own_parts.task_with(loss=lambda _, out, labels, default: (default(out, labels), logged))
    with pytest.raises(CapsjaxError, match=f"Odd.loss .*{words}"):
        called(task, f"{__name__}:scaled")


@pytest.mark.slow
@pytest.mark.parametrize(("parts", "on_device"), [(1, "0"), (2, "1")])
def test_it_sees_the_batch_step_key_and_extra_outputs(parts, on_device, tmp_path, monkeypatch):
    def train(name, steps):
        changes = {"train.loss": f"{__name__}:watching", "train.accumulate": parts}
        config = tiny_config(changes=changes | {"train.log_every": 1, "train.max_steps": steps})
        own = {"network": Network, "task": Penalised(), "augment": grey}
        capsjax.train(config, tmp_path / name, data=shapes(10), **own)

    monkeypatch.setenv("CAPSJAX_DATA_ON_DEVICE", on_device)
    for name, steps in (("whole", 3), ("parts", 1), ("parts", 3)):
        train(name, steps)
    assert_identical(tmp_path / "parts", tmp_path / "whole")
    lines = read_metrics(tmp_path / "whole")
    assert [(x["at"], x.get("at_first")) for x in lines] == [(0, 1), (1, None), (2, None)]
    assert len({x["drawn"] for x in lines}) == 3
    assert lines[-1]["validation_loss"] > 100
    for line in lines:
        assert (line["brightness"], line["same_labels"]) == pytest.approx((0.25, 1), abs=1e-4)
        assert line["loss"] == pytest.approx(line["plain"] + line["energy"], rel=1e-5)


@pytest.mark.slow
def test_a_network_with_extra_outputs_predicts_reports_and_exports(pictures, tmp_path):
    summary = capsjax.train(
        tiny_config(pictures, {"train.max_steps": 1}), tmp_path, network=Network
    )
    model, (images, _) = capsjax.load(tmp_path, network=Network), shapes(2)
    predictions = model.predict(images)
    np.testing.assert_allclose(predictions.scores.sum(-1), 1, rtol=1e-5)
    assert predictions.poses is None
    assert analysis.Study(tmp_path, network=Network).evaluation.accuracy == summary["test_accuracy"]
    capsjax.export(model, path := tmp_path / "model.onnx")
    (scores,) = onnxruntime.InferenceSession(path).run(["scores"], {"images": images})
    np.testing.assert_allclose(scores, predictions.scores, atol=1e-5)


@pytest.mark.slow
def test_cached_features_have_a_step_but_no_pixels(run, tmp_path):
    def train(loss):
        frozen = {"train.init_from": run, "model.freeze_backbone": True, "train.views": 1}
        changes = {"data.augment.pad": 0, "train.max_steps": 2, "train.loss": f"{__name__}:{loss}"}
        capsjax.train(tiny_config(changes=frozen | changes), tmp_path, data=shapes(8, seed=5))

    with pytest.raises(CapsjaxError, match=r"context\.batch needs the pixels.*train\.views=None"):
        train("watching")
    train("stepping")
    assert read_metrics(tmp_path)[0]["at"] == 0.5


def batch_s_mean_label(output, labels):
    return labels.mean() + 0 * output.scores.sum(-1)


def test_padding_leaves_a_batch_s_statistics_as_they_are(tmp_path):
    changes = {"train.loss": f"{__name__}:batch_s_mean_label", "train.max_steps": 1}
    images, _ = shapes(1, seed=1)
    data = {"train": shapes(3), "validation": (images[:2], [0, 2])}
    assert capsjax.train(tiny_config("", changes), tmp_path, data=data)["validation_loss"] == 1
