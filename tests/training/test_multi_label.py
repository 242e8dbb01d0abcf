"""The task of several labels an image, from training to a comparison."""

import csv
import json
import re
import shutil

import jax
import jax.export
import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

import capsjax
from capsjax import CapsjaxError, losses
from capsjax.analysis import Study, figures, measure_robustness, report, tables
from capsjax.cli import main
from capsjax.config.overrides import override
from capsjax.data import PictureFormat, Preprocessing
from capsjax.layers.methods import METHODS
from capsjax.models import Blueprint, Network
from capsjax.tasks import MultiLabel, Task
from capsjax.training import Batch, Learner
from tests.tiny import CLASSES, shapes, tiny_config

COLOURS = ("blue", "green", "red")
CHANGES = {"data.normalize": "unit", "data.label_separator": "|", "model.decoder": True}


def colours(count, seed=0):
    """Each channel that is named has a bright patch."""
    random = np.random.default_rng(seed)
    rows = (np.arange(count)[:, None] >> np.arange(3)) & 1
    images = random.integers(0, 60, (count, 12, 12, 3), np.uint8)
    images[:, 2:10, 2:10] += (180 * rows[:, None, None, ::-1]).astype(np.uint8)
    return images, rows.astype(np.int32)


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("several"), ["path,labels,split"]
    for index, (image, row) in enumerate(zip(*colours(120), strict=True)):
        Image.fromarray(image).save(folder / f"{index}.png")
        names = "|".join(np.array(COLOURS)[row == 1])
        lines.append(f"{index}.png,{names},{'train' if index < 96 else 'test'}")
    (folder / "labels.csv").write_text("\n".join(lines))
    changes = CHANGES | {"model.width": 4, "train.epochs": 8, "train.checkpoint_every": None}
    capsjax.train(tiny_config(folder / "labels.csv", changes), folder / "run")
    return folder / "run"


def test_the_figures_are_scikit_learns():
    random = np.random.default_rng(0)
    labels = (random.random((200, 4)) < 0.4).astype(np.int32)
    scores = (0.3 * labels + 0.7 * random.random(labels.shape)).astype(np.float32)
    found, said = MultiLabel().evaluate("abcd", labels, scores), scores >= 0.5
    pairs = zip(scores, labels, strict=True)
    ranked = [set(np.argsort(-x)[: y.sum()]) == set(np.flatnonzero(y)) for x, y in pairs if y.any()]
    assert found.accuracy == metrics.accuracy_score(labels, said)
    assert found.metrics == pytest.approx(
        {
            "exact_match": found.accuracy,
            "ranked_match": np.mean(ranked),
            "precision": metrics.precision_score(labels, said, average="macro"),
            "recall": metrics.recall_score(labels, said, average="macro"),
            "f1": metrics.f1_score(labels, said, average="macro"),
            "micro_f1": metrics.f1_score(labels, said, average="micro"),
            "mean_average_precision": metrics.average_precision_score(labels, scores),
            "auc": metrics.roc_auc_score(labels, scores),
        }
    )
    np.testing.assert_array_equal(
        found.confusion, metrics.multilabel_confusion_matrix(labels, said)
    )


def test_a_threshold_has_the_best_f1_and_otherwise_stays():
    labels = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0], [1, 1, 0]])
    scores = np.float32([[0.1, 0.2, 0.3, 0.32, 0.4], [0.1, 0.2, 0.7, 0.8, 0.9], [0.9] * 5]).T
    chosen = MultiLabel().choose_on_validation(labels, scores)
    assert chosen["thresholds"] == pytest.approx([0.15, 0.5, 0.5])


def test_both_losses_take_rows():
    scores, rows = np.float32([[0.8, 0.3, 0.6]]), np.array([[1, 0, 1]])
    assert losses.margin_loss(scores, rows) == pytest.approx(0.1**2 + 0.5 * 0.2**2 + 0.3**2)
    found = losses.binary_cross_entropy(np.log(scores / (1 - scores)), rows)
    assert found == pytest.approx(-np.log(0.8 * 0.7 * 0.6))
    with pytest.raises(CapsjaxError, match="0 or 1 for each"):
        losses.binary_cross_entropy(scores, np.array([1]))


@pytest.mark.slow
def test_validation_data_chooses_the_thresholds_that_the_test_is_scored_with(several):
    summary, model = json.loads((several / "summary.json").read_text()), capsjax.load(several)
    validation = model.split("validation")
    scores = model.predict(validation.images).scores
    chosen = MultiLabel().choose_on_validation(validation.labels, scores)["thresholds"]
    assert model.task.thresholds == summary["thresholds"] == pytest.approx(chosen, abs=1e-5)
    assert summary["test_accuracy"] == summary["test_exact_match"] == model.evaluate().accuracy
    assert summary["test_accuracy"] > 0.7
    assert summary["test_mean_average_precision"] > 0.9


@pytest.mark.slow
def test_a_run_predicts_by_its_own_thresholds_finished_or_not(several, tmp_path):
    run = shutil.copytree(several, tmp_path / "run")
    summary = json.loads((run / "summary.json").read_text())
    (run / "summary.json").write_text(json.dumps(summary | {"thresholds": [0, 2, 0]}))
    assert capsjax.load(run).predict(colours(2)[0]).labels == [["blue", "red"]] * 2
    (run / "summary.json").unlink()
    assert capsjax.load(run).task.thresholds == summary["thresholds"]


@pytest.mark.slow
@pytest.mark.oldest
def test_the_commands_follow(several, tmp_path, capsys):
    def printed(*arguments):
        main([*map(str, arguments)])
        return capsys.readouterr().out

    files, model = [several.parent / f"{index}.png" for index in (0, 5)], capsjax.load(several)
    predictions = model.predict(files)
    assert predictions.labels == [[], ["blue", "red"]]
    lines = printed("predict", several, *files, "--json").splitlines()
    assert [json.loads(line)["labels"] for line in lines] == predictions.labels
    assert printed("predict", several, files[0]).endswith(": (no class)\n")
    header, none, two = printed("predict", several, *files, "--csv").splitlines()
    assert (header, none) == ("path,label,score,label_2,score_2", f"{files[0]},,,,")
    assert set(two.split(",")[1::2]) == {"blue", "red"}
    evaluation = printed("evaluate", several, several.parent / "labels.csv")
    assert "Exact match" in evaluation
    assert "accuracy" not in evaluation  # a class's share of hits is only its recall

    for _ in range(2):
        printed("export", several, f"--output={tmp_path / 'model'}")
    exported = jax.export.deserialize(bytearray((tmp_path / "model").read_bytes()))
    thresholds = json.loads((tmp_path / "model.json").read_text())["thresholds"]
    is_shown = np.asarray(exported.call(colours(6)[0][[0, 5]])) >= thresholds
    assert is_shown.tolist() == [[False] * 3, [True, False, True]]

    printed("compare", several, f"--output={tmp_path}")
    assert "mean_average_precision" in (tmp_path / "comparison_tables/metrics.csv").read_text()


@pytest.mark.slow
def test_a_report_draws_each_label_from_its_own_capsule(several, tmp_path):
    study = Study(several, sample=8)
    page = capsjax.analysis.report(study, tmp_path).read_text()
    assert "Exact match" in page
    assert 'alt="Reconstructions"' in page
    assert all(
        set(row) == {"average", "precision", "recall", "f1"} for row in tables.averages(study)
    )
    for row in tables.confusion(study):
        assert row["true_positives"] + row["false_negatives"] == 12
    panels = np.reshape(figures.reconstructions(study).axes, (-1, 8))
    drawn = [sorted(filter(None, (x.get_xlabel() for x in column))) for column in panels[1:].T]
    assert drawn == study.classifier.predict(study.shown.images[:]).labels
    found = measure_robustness(study, [1.0])
    assert found["sample"] > 0.5
    assert found["pgd_1"] == 0


@pytest.mark.slow
def test_mistakes_name_every_class(several):
    study = Study(several, sample=8)
    study.classifier.task = study.classifier.task.with_choices({"thresholds": [2, 2, 2]})
    rows = list(tables.mistakes(study))
    assert len(rows) == 21
    assert {row["prediction"] for row in rows} == {"(no class)"}
    assert "blue + green + red" in {row["label"] for row in rows}
    assert figures.mistakes(study).axes[0].get_xlabel().startswith("(no class)")


@pytest.mark.slow
def test_one_label_and_several_meet_only_where_that_is_clear(several, run, pictures, tmp_path):
    images, rows = colours(8, seed=1)
    np.savez(tmp_path / "one.npz", images=images[:3], labels=["red", "blue", "red"])
    assert capsjax.load(several).split(tmp_path / "one.npz").labels[0].tolist() == [0, 0, 1]
    np.savez(tmp_path / "several.npz", images=images, labels=rows, class_names=CLASSES)
    with pytest.raises(CapsjaxError, match=r"names one class for each image, but image 0"):
        capsjax.load(run).evaluate(tmp_path / "several.npz")
    for data, changes, task, words in [
        (colours(16), {"train.loss": "spread"}, None, "Choose from: margin, binary_cross_entropy"),
        (shapes(8), {"train.loss": "binary_cross_entropy"}, None, "has one label an image"),
        (colours(16), {}, Task(), "must be a capsjax.tasks.MultiLabel"),
        (shapes(8), {}, MultiLabel(), "must not be"),
    ]:
        with pytest.raises(CapsjaxError, match=words):
            capsjax.train(tiny_config(changes=changes), tmp_path / "run", data=data, task=task)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("routing", "loss"),
    [
        *((name, None) for name in (*METHODS, "pooling")),
        ("modified", "binary_cross_entropy"),
        ("pooling", "margin"),
    ],
)
def test_every_routing_learns_them(routing, loss):
    changes = {"model.routing": routing, "train.loss": loss, "train.schedule": "constant"}
    config = override(tiny_config(changes=changes), {"model.width": 4, "model.capsules": 4})
    shape, (images, rows) = (12, 12, 3), colours(16)
    blueprint = Blueprint(lambda rngs: Network(config.model, shape, 3, most_labels=3, rngs=rngs))
    learner = Learner(config, Preprocessing(PictureFormat(*shape), None, "unit"), blueprint, 1)
    state, step = jax.jit(learner.init)(0), jax.jit(learner.step)
    for _ in range(150):
        state, _ = step(state, Batch(images, rows))
    _, scores = jax.jit(learner.losses_and_scores)(state.weights, Batch(images, rows))
    found = MultiLabel().evaluate(COLOURS, rows, np.asarray(scores))
    assert found.metrics["mean_average_precision"] > 0.9


def test_top_shows_which_classes_were_predicted(several, capsys):
    image = str(several.parent / "1.png")
    (predicted,) = capsjax.load(several).predict(image).labels
    assert 0 < len(predicted) < 3
    main(["predict", str(several), image, "--top=3"])
    assert {*re.findall(r"not (\w+)", capsys.readouterr().out)} == {*COLOURS} - {*predicted}
    main(["predict", str(several), image, "--top=3", "--csv"])
    (row,) = csv.DictReader(capsys.readouterr().out.splitlines())
    assert row["labels"].split("; ") == predicted


def test_images_without_any_label_have_no_recall(several, tmp_path):
    images = colours(24, seed=5)[0][::8]
    np.savez(path := tmp_path / "a.npz", x=images, y=np.zeros((3, 3), int), class_names=COLOURS)
    study = Study(several, path)
    assert "recall 0" not in str(study.evaluation)
    assert study.evaluation.metrics.keys() == {"exact_match"}
    assert report(study, tmp_path / "report.html").exists()


def test_a_class_that_is_only_predicted_is_in_no_mean():
    scores, labels = np.eye(3, dtype=np.float32)[[0, 0, 2, 1]], np.array([0, 0, 0, 1])
    found = Task().evaluate("abc", labels, scores)
    assert found.metrics["recall"] == found.balanced_accuracy == pytest.approx((2 / 3 + 1) / 2)
