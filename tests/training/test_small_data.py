"""Raw values, signals, folds and the usual metrics, through whole runs."""

import json

import jax
import jax.export
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import capsjax
from capsjax import CapsjaxError, analysis
from capsjax.cli import main
from capsjax.config.overrides import override
from capsjax.data import PictureFormat, Preprocessing
from capsjax.intervals import over_folds
from capsjax.layers.methods import METHODS
from capsjax.models.backbones import BACKBONES
from capsjax.runs.metrics import read_metrics
from capsjax.runs.record import Record
from capsjax.search import plan
from capsjax.tasks import Task
from tests.data.samples import load, noise, refusal
from tests.tiny import shapes, tiny_config
from tests.training.runs import contents


def waves(count, seed):
    """Two channels of a sensor with a large offset. Only the second shows the frequency."""
    random, labels = np.random.default_rng(seed), np.arange(count) % 2
    phases = np.outer(0.3 + 0.6 * labels, np.arange(64)) + random.uniform(0, 6, (count, 1))
    values = np.stack([random.normal(size=phases.shape), 1e-3 * np.sin(phases) + 5], -1)
    return values[:, None], labels


def bands(count, seed):
    """Five bands of noise, and the shapes in the last."""
    images, labels = shapes(count // 3, seed)
    values = np.random.default_rng(seed).integers(0, 4096, (*images.shape[:3], 5))
    values[..., 4] = images[..., 0] * 9.0 - 500
    return values.astype(np.int16), labels


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.parametrize("make", [waves, bands])
def test_raw_values_train_predict_export_and_report(make, tmp_path):
    (images, labels), (test, answers) = make(120, 0), make(24, 1)
    np.savez(tmp_path / "a.npz", x_train=images, y_train=labels, x_test=test, y_test=answers)
    changes = {"model.decoder": True, "train.best_by": "auc", "train.epochs": 8, "model.width": 4}
    summary = capsjax.train(tiny_config(tmp_path / "a.npz", changes), run := tmp_path / "run")
    assert summary["test_auc"] > 0.9
    aucs = {x["step"]: x["validation_auc"] for x in read_metrics(run) if "validation_auc" in x}
    assert aucs[summary["checkpoint"]] == max(aucs.values())

    model = capsjax.load(run)
    scores = model.predict(test).scores
    assert np.mean(scores.argmax(-1) == answers) == summary["test_accuracy"]
    (tmp_path / "new").mkdir()
    np.save(tmp_path / "new/0.npy", test[0].squeeze())
    np.testing.assert_allclose(model.predict(tmp_path / "new").scores, scores[:1], atol=1e-5)
    for _ in ("written", "replaced"):
        description = capsjax.export(model, tmp_path / "model")
    assert json.loads(description.read_text())["values"] == "raw"
    exported = jax.export.deserialize(bytearray((tmp_path / "model").read_bytes()))
    np.testing.assert_allclose(exported.call(np.float32(test)), scores, atol=1e-3)
    page = analysis.report(run).read_text()
    for figure in ("Evidence for the class", "Reconstructions", "Rotation, shift and scale"):
        assert f'alt="{figure}"' in page
    assert ("The positive class is “1”" in page) == (make is waves)


@pytest.mark.parametrize(
    ("routing", "backbone"),
    list(
        zip(METHODS, [x for x in BACKBONES if x not in ("dinov2", "convnet3d")] * 2, strict=False)
    ),
)
def test_kernels_and_windows_of_a_signal_have_one_row(routing, backbone):
    changes = {"model.routing": routing, "model.backbone": backbone, "model.depth": 2}
    config = override({}, changes | {"model.width": 6, "model.convolution": "lax"})
    signal = PictureFormat(1, 99, 2, values="raw")
    preprocessing = Preprocessing(signal, None, "per_channel", (0, 0), (1, 1))
    blueprint = Record(config, ("a", "b"), preprocessing, "").blueprint()
    kernels = [x for name, x in blueprint.shapes.items() if name.endswith("kernel") and x.ndim == 4]
    assert {kernel.shape[0] for kernel in kernels} == {1}
    output = jax.eval_shape(
        lambda weights: blueprint.network(weights)(np.zeros((3, 1, 99, 2), "f")), blueprint.shapes
    )
    hidden = output.routed[0].couplings.shape
    assert (hidden[1], hidden[3]) == (1, 8 * METHODS[routing].window)
    assert output.scores.shape == (3, 2)


def test_weights_for_pixels_do_not_meet_raw_values(run, tmp_path):
    with pytest.raises(CapsjaxError, match=r"trained with data\.values=pixels"):
        capsjax.train(tiny_config("", {"train.init_from": run}), tmp_path, data=bands(12, 0))


def test_the_auc_is_scikit_learns_with_ties():
    random = np.random.default_rng(0)
    labels, scores = random.integers(0, 5, 300), random.multinomial(8, [0.2] * 5, 300) / 8
    expected = roc_auc_score(labels, scores, multi_class="ovr")
    assert Task().evaluate("abcde", labels, scores).metrics["auc"] == pytest.approx(expected)


def test_logits_in_place_of_scores_give_the_auc_of_their_softmax_and_their_own_margins():
    random = np.random.default_rng(0)
    labels = random.integers(0, 3, 100)
    logits = (3 * random.normal(size=(100, 3)) + 2 * np.eye(3)[labels] - 1).astype(np.float32)
    expected = roc_auc_score(labels, jax.nn.softmax(logits), multi_class="ovr")
    assert Task().evaluate("abc", labels, logits).metrics["auc"] == pytest.approx(expected)
    assert Task().distance_to_mistake(np.float32([[-2, -5, -7]]), np.array([0])).item() == 3


def test_the_usual_metrics_by_hand():
    ill = np.float32([0.1, 0.3, 0.6, 0.4, 0.9])
    scores = np.stack([1 - ill, ill], -1) * np.float32([[1], [0.9], [0.1], [1], [0.5]])
    evaluation = Task().evaluate(("well", "ill"), np.array([0, 0, 0, 1, 1]), scores)
    means = dict.fromkeys(("precision", "recall", "f1"), 7 / 12)
    expected = {"auc": 5 / 6, **means, "sensitivity": 1 / 2, "specificity": 2 / 3}
    assert evaluation.metrics == pytest.approx(expected)
    assert "the positive class is 'ill'" in str(evaluation)
    alone = Task().evaluate(("well", "ill"), np.ones(5, int), scores).metrics
    assert ("auc" in alone, "specificity" in alone, alone["sensitivity"]) == (False, False, 0.4)
    three = Task().evaluate(
        "abc", np.array([0, 1, 1]), np.float32([[5, 4, 1], [1, 8, 1], [6, 3, 1]])
    )
    assert three.metrics["auc"] == pytest.approx(0.5)
    assert "sensitivity" not in three.metrics


@pytest.mark.parametrize("has_groups", [False, True])
def test_folds_are_stratified_hold_each_picture_once_and_keep_groups_whole(has_groups, tmp_path):
    images, labels = noise(60, 2, 2), np.repeat([0, 1], [48, 12])
    images[:, 0, 0] = np.arange(60)
    groups = {"groups": np.arange(60) // 3} if has_groups else {}
    test = {"test_images": 255 - images[:4], "test_labels": labels[:4]}
    np.savez(tmp_path / "a.npz", images=images, labels=labels, **groups, **test)
    held = []
    for fold in range(4):
        dataset = load(tmp_path / "a.npz", validation_fraction=0.2, folds=4, fold=fold)
        parts = [x.images[:, 0, 0, 0] for x in (dataset.train, dataset.validation, dataset.test)]
        assert sorted(np.concatenate(parts)) == list(range(60))
        assert np.bincount(dataset.test.labels).tolist() == [12, 3]
        assert (sum(len(set(part // 3)) for part in parts) == 20) == has_groups
        held += parts[2].tolist()
    assert sorted(held) == list(range(60))


def test_folds_that_cannot_be_are_refused():
    assert "data.folds is 5" in refusal(load, arrays=(noise(4, 2, 2), [0, 1] * 2), folds=5)
    arrays = (noise(5, 2, 2), [0, 0, 0, 0, 1])
    with pytest.raises(CapsjaxError, match="All of the class '1'"):
        [load(arrays=arrays, folds=2, fold=fold) for fold in (0, 1)]
    with pytest.raises(CapsjaxError, match=r"below data\.folds"):
        override({}, {"data.folds": 3, "data.fold": 3})


def test_a_sweep_trains_every_fold_of_every_setting():
    runs = plan({"data.folds": 2}, {"model.routing": ["uniform", "pooling"]})
    assert [config.data.fold for config in runs.values()] == [0, 1, 0, 1]


def test_the_interval_of_folds():
    # Their deviation is 0.1, Student's t is 4.303, and the variance counts 1/3 + 1/2 times.
    assert over_folds([0.4, 0.5, 0.6]) == pytest.approx((0.5, 0.1072, 0.8928), abs=1e-4)
    assert over_folds([0.8, 1.0], (0, 1))[2] == 1


@pytest.mark.slow
def test_one_call_cross_validates_and_a_second_trains_nothing(run, pictures, tmp_path):
    config = tiny_config(pictures, {"data.folds": 2, "train.epochs": 1})
    summary = capsjax.train(config, tmp_path)
    found = [capsjax.load(tmp_path / f"fold_{fold}").evaluate().accuracy for fold in (0, 1)]
    assert (summary["test_accuracy_by_fold"], summary["test_examples"]) == (found, 96)
    assert summary["test_accuracy"] == pytest.approx(np.mean(found))
    assert summary["test_auc_interval"][0] <= summary["test_auc"] <= summary["test_auc_interval"][1]
    before = contents(tmp_path)
    assert capsjax.train(config, tmp_path) == json.loads((tmp_path / "summary.json").read_text())
    main(["train", f"--workdir={tmp_path}"])
    with pytest.raises(CapsjaxError, match=r"data\.folds \(2 then, 3 now\)"):
        capsjax.train(override(config, {"data.folds": 3}), tmp_path)
    assert contents(tmp_path) == before
    with pytest.raises(CapsjaxError, match="holds a single run"):
        capsjax.train(config, run)
