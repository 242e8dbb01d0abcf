"""`train(..., augment=f)`, and the soft labels that it may give."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import capsjax
from capsjax import CapsjaxError, analysis
from capsjax.cli import main
from capsjax.models import Output, Spec
from capsjax.models.backbones.base import LayerFactory
from capsjax.models.decoder import Decoder
from capsjax.recipe.augmenting import checked
from capsjax.runs.metrics import read_metrics
from capsjax.training import Batch
from tests.tiny import shapes, tiny_config
from tests.training import own_parts
from tests.training.runs import assert_identical
from tests.training.test_step import BATCH, learner_for

SPEC = Spec(None, None, ("a", "b", "c"))
PIXELS = Batch(jnp.zeros((8, 12, 12, 3)), jnp.zeros(8, int))


def seen_by(changes, seed=0, step=0):
    """The key and the batch of each call in one step."""
    learner, seen = learner_for(tiny_config(changes=changes)), []

    def watched(state):
        def augment(key, batch):
            seen.append((jax.random.key_data(key), batch))
            return batch

        learner.recipe = dataclasses.replace(learner.recipe, augment=augment)
        learner.step(learner.init(0)._replace(seed=state[0], step=state[1]), BATCH)
        return seen

    return jax.jit(watched)((np.uint32(seed), np.int32(step)))


@pytest.mark.slow
def test_it_sees_the_whole_augmented_batch_and_a_key_of_the_seed_and_the_step():
    ((key, batch),) = whole = seen_by({})
    assert batch.inputs.max() <= 1
    assert np.abs(batch.inputs - BATCH.inputs / 255).max() > 0.1
    np.testing.assert_array_equal(batch.targets, BATCH.targets)
    jax.tree.map(np.testing.assert_array_equal, seen_by({"train.accumulate": 4}), whole)
    others = [seen_by({}, **other)[0][0] for other in ({"seed": 1}, {"step": 1})]
    assert len({x.tobytes() for x in (key, *others)}) == 3


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (tuple(PIXELS), "Batch.inputs, targets., not tuple"),
        (PIXELS._replace(targets=(PIXELS.targets, 0.5)), "one array of inputs, and one of targets"),
        (PIXELS._replace(inputs=PIXELS.inputs[:4]), r"not float32 of shape \(4, 12, 12, 3\)"),
        (PIXELS._replace(inputs=PIXELS.inputs.astype("uint8")), "not uint8"),
        (PIXELS._replace(targets=0.5 * PIXELS.targets), r"soft labels of shape \(8, 3\).*one_hot"),
        (PIXELS._replace(targets=jnp.zeros((8, 10))), r"not float32 of shape \(8, 10\)"),
    ],
)
def test_a_result_of_the_wrong_form_is_named(result, words):
    with pytest.raises(CapsjaxError, match=words):
        checked(lambda key, batch: result, SPEC)(jax.random.key(0), PIXELS)


def test_rows_of_integers_are_soft_labels_unless_the_run_has_several_labels():
    rows = PIXELS._replace(targets=jnp.zeros((8, 3), int))
    augment, key = checked(lambda key, batch: rows, SPEC), jax.random.key(0)
    assert [augment(key, x).targets.dtype for x in (PIXELS, rows)] == ["float32", "int32"]


@pytest.mark.parametrize(
    ("changes", "augment", "words"),
    [
        ({}, "mine:mixup", "must be a function"),
        (
            {"model.freeze_backbone": True, "train.views": 2, "model.pretrained": "a"}
            | {"model.backbone": "resnet18"},
            own_parts.mixup,
            "augment needs the pixels.*train.views=None",
        ),
    ],
)
def test_it_is_refused_before_the_data_is_read(changes, augment, words, tmp_path):
    with pytest.raises(CapsjaxError, match=words):
        capsjax.train(tiny_config("./no_such_data", changes), tmp_path, augment=augment)


@pytest.mark.parametrize(
    ("most_labels", "labels"), [(1, [2, 0]), (2, [[1, 0, 1], [0, 1, 0]])], ids=["one", "several"]
)
def test_the_decoder_draws_every_class_of_a_soft_label(most_labels, labels):
    @jax.jit
    def drawings(poses, labels):
        factory = LayerFactory(jnp.dtype("float32"), "lax", nnx.Rngs(0))
        decoder, scores = Decoder(3, 4, (2, 2, 1), factory, most_labels), jnp.zeros((2, 3))

        def draw(labels, poses=poses):
            return decoder.draw(Output(scores, scores, poses), labels)

        rows = jax.nn.one_hot(labels, 3) if most_labels == 1 else labels.astype("float32")
        slopes = jax.grad(lambda x: draw(jnp.full((2, 3), 1 / 3), x).sum())(poses)
        return draw(labels), draw(rows), slopes

    poses = np.random.default_rng(0).normal(size=(2, 3, 4))
    hard, soft, slopes = drawings(poses, np.array(labels))
    np.testing.assert_allclose(soft, hard, atol=1e-6)
    assert np.abs(slopes).sum(-1).all()


@pytest.mark.slow
def test_mixup_learns_resumes_and_is_not_needed_to_load(run, pictures, tmp_path, monkeypatch):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    summary = capsjax.train(tiny_config(pictures), whole, augment=own_parts.mixup)
    assert summary["test_accuracy"] > 0.8
    line = read_metrics(whole)[-1]
    assert line["loss"] > 2 * line["validation_loss"]  # which has no mixtures
    assert line["accuracy"] > 0.6
    assert capsjax.load(whole).evaluate().accuracy == summary["test_accuracy"]
    comparison = analysis.compare([run, whole])
    assert len(comparison.variants) == 2
    assert "mixup" in comparison.variants[1].name
    assert analysis.report(comparison, tmp_path).stat().st_size

    capsjax.train(tiny_config(pictures, {"train.max_steps": 3}), parts, augment=own_parts.mixup)
    command = ["train", f"--workdir={parts}", "--config.train.max_steps=None"]
    with pytest.raises(CapsjaxError, match="its own augment: pass that"):
        capsjax.train(tiny_config(pictures), parts)
    with pytest.raises(SystemExit, match=r"uses the augment.*--allow-import"):
        main(command)
    with monkeypatch.context() as patch:
        patch.setattr(own_parts, "CONCENTRATION", 0.3)
        with pytest.raises(SystemExit, match=r"your code \(the augment\), or a constant"):
            main([*command, "--allow-import"])
    main([*command, "--allow-import"])
    assert_identical(parts, whole)
    assert json.loads((parts / "summary.json").read_text())["resumed_from"] == 3


@pytest.mark.slow
def test_soft_rows_of_0_and_1_train_several_labels_as_hard_ones_do(tmp_path):
    def as_floats(key, batch):
        return batch._replace(targets=batch.targets.astype(float))

    images, labels = shapes(8)
    data = images, np.eye(3, dtype=int)[labels] | np.eye(3, dtype=int)[np.arange(24) % 3]
    changes = {"train.max_steps": 2, "train.accumulate": 2, "model.decoder": True}
    for name, augment in (("hard", None), ("soft", as_floats)):
        capsjax.train(tiny_config(changes=changes), tmp_path / name, data=data, augment=augment)
    (hard,), (soft,) = (read_metrics(tmp_path / name) for name in ("hard", "soft"))
    assert soft == pytest.approx(hard, rel=1e-4)
