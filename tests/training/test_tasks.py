"""Regression, reconstruction and a user's own task, from training to an export."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import onnxruntime
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import capsjax
from capsjax import analysis
from capsjax.cli import main
from capsjax.errors import CapsjaxError
from capsjax.recipe.own_parts import OwnParts
from capsjax.runs.metrics import read_metrics
from capsjax.runs.record import Record
from capsjax.tasks import BaseTask, Task
from capsjax.training.transfer import from_run
from tests.tiny import shapes, tiny_config

UNITS, OFFSETS = np.array([1e6, 1e-5]), np.array([-3e7, 0])


def squares(count, seed):
    """A bright square on noise, and its row and column in two absurd units."""
    random = np.random.default_rng(seed)
    images = random.integers(0, 60, (count, 12, 12, 3), np.uint8)
    for image, (top, left) in zip(images, places := random.integers(0, 9, (count, 2)), strict=True):
        image[top : top + 4, left : left + 4] += 190
    return images, (places + 0.01 * random.random((count, 2))) * UNITS + OFFSETS


DATA = {"train": squares(96, 0), "test": squares(21, 1)}
UNLABELLED = {name: (images, None) for name, (images, _) in DATA.items()}
IMAGES, PLACES = DATA["test"]
CHANGES = {"data.augment.pad": 0, "data.augment.shift": None, "train.epochs": 16}
CONFIG = tiny_config(changes=CHANGES)


@pytest.fixture(scope="module")
def regression(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks") / "regression"
    capsjax.train(CONFIG, folder, data=DATA)
    return folder


@pytest.fixture(scope="module")
def reconstruction(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks") / "reconstruction"
    capsjax.train(CONFIG, folder, data=UNLABELLED)
    return folder


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def test_regression_learns_numbers_on_any_scale(regression):
    from sklearn.metrics import mean_absolute_error, r2_score

    summary, model = summary_of(regression), capsjax.load(regression)
    values = model.predict(IMAGES).values
    each = r2_score(PLACES, values, multioutput="raw_values")
    assert each.min() > 0.7
    assert_allclose([summary["test_r2_0"], summary["test_r2_1"]], each, 1e-3)
    assert_allclose(summary["test_mae"], mean_absolute_error(PLACES, values), 1e-3)
    assert_allclose(model.evaluate(source=DATA).r2, summary["test_r2"], 1e-4)
    assert "test_accuracy" not in summary


def test_only_a_task_whose_targets_survive_is_shifted(regression, reconstruction):
    shifts = [
        Record.read(x).resolved_config.data.augment.shift for x in (regression, reconstruction)
    ]
    assert shifts == [0, 0.08]


def test_regression_sees_an_images_brightness(regression):
    model = capsjax.load(regression)
    assert (model.inputs(IMAGES // 2) < model.inputs(IMAGES // 2 + 100)).all()


def test_a_frozen_task_may_have_a_name_and_choose_by_its_own_figure(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Graded(Task):
        name = "graded"
        goals = {"f1": 1}  # noqa: RUF012

    summary = capsjax.train(tiny_config(), tmp_path, data=shapes(32), task=Graded())
    assert summary["validation_f1"] == max(
        x.get("validation_f1", 0) for x in read_metrics(tmp_path)
    )
    assert Record.read(tmp_path).deciding_figure == ("f1", 1)


def test_the_numbers_scale_comes_from_the_training_split_alone(regression):
    model = capsjax.load(regression)
    trained = model.split("train", source=DATA).labels.astype(float)
    assert_allclose(model.record.spec.statistics["mean"], trained.mean(0))


@pytest.mark.slow
@pytest.mark.parametrize(("task", "data"), [("regression", DATA), ("reconstruction", UNLABELLED)])
def test_a_resumed_run_is_the_same(task, data, request, tmp_path):
    capsjax.train(tiny_config(changes=CHANGES | {"train.max_steps": 13}), tmp_path, data=data)
    stated = tiny_config(changes=CHANGES | {"train.task": task})
    assert capsjax.train(stated, tmp_path, data=data)["resumed_from"] == 13
    assert read_metrics(tmp_path) == read_metrics(request.getfixturevalue(task))


@pytest.mark.slow
def test_exports_give_the_predictions(regression, reconstruction, tmp_path):
    for run, name in ((regression, "values"), (reconstruction, "errors")):
        found = (model := capsjax.load(run)).predict(IMAGES)
        capsjax.export(model, tmp_path / "model.onnx")
        capsjax.export(model, path := tmp_path / "model.jaxexport")
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
        by_jax = jax.export.deserialize(bytearray(path.read_bytes())).call(IMAGES)
        for values in (session.run([name], {"images": IMAGES})[0], by_jax):
            assert (np.abs(values - found.values) < 1e-3 * found.values.std(0)).all()
    (drawn,) = session.run(["reconstructions"], {"images": IMAGES})
    assert_allclose(drawn, found.reconstructions, atol=1e-4)


@pytest.mark.slow
def test_raw_values_are_reconstructed_in_their_own_units(tmp_path):
    random = np.random.default_rng(0)
    signals = random.normal([50, -3e4], [2, 700], (40, 1, 32, 2)).astype("f")
    capsjax.train(tiny_config("", {"train.max_steps": 2}), tmp_path / "run", data=(signals, None))
    found = (model := capsjax.load(tmp_path / "run")).predict(signals)
    errors = (found.reconstructions - signals) / (6 * np.array(model.preprocessing.std))
    assert_allclose(np.square(errors).mean((1, 2, 3)), found.values, 1e-3)
    capsjax.export(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (drawn,) = session.run(["reconstructions"], {"images": signals})
    assert_allclose(drawn, found.reconstructions, 1e-4)


def test_the_commands_print_the_numbers(regression, tmp_path, capsys):
    Image.fromarray(IMAGES[0]).save(path := tmp_path / "one.png")
    expected = capsjax.load(regression).predict(path).values[0]
    main(["predict", str(regression), str(path), "--csv"])
    header, row = capsys.readouterr().out.splitlines()
    assert header == "path,0,1"
    assert_array_equal(np.float32(row.split(",")[1:]), expected)
    np.savez(tmp_path / "new.npz", images=IMAGES, labels=PLACES)
    main(["evaluate", str(regression), str(tmp_path / "new.npz"), "--json"])
    assert_allclose(
        json.loads(capsys.readouterr().out)["r2"], summary_of(regression)["test_r2"], 1e-4
    )


@pytest.mark.slow
def test_reports_show_the_tasks_own_figures(regression, reconstruction, tmp_path):
    study = analysis.Study(regression, source=DATA)
    assert "Predictions against targets" in analysis.report(study, tmp_path / "a.html").read_text()
    worst = next(iter(analysis.tables.errors(study)))
    errors = np.square((study.predictions - PLACES) / DATA["train"][1].std(0)).mean(1)
    assert worst["image"] == errors.argmax()
    assert_allclose(worst["1 target"], PLACES[errors.argmax(), 1], 1e-6)
    for needs_classes in (
        analysis.tables.confusion,
        analysis.figures.evidence,
        analysis.measure_robustness,
    ):
        with pytest.raises(analysis.NotApplicable, match="classes"):
            needs_classes(study)
    page = analysis.report(analysis.Study(reconstruction, source=UNLABELLED), tmp_path / "b.html")
    assert 'alt="Reconstructions"' in page.read_text()


def test_reconstruction_beats_the_mean_image(reconstruction):
    found, pixels = capsjax.load(reconstruction).predict(IMAGES), IMAGES / 255
    errors = np.square(found.reconstructions - pixels).mean((1, 2, 3))
    assert_allclose(found.values, errors, 1e-4)
    assert_allclose(summary_of(reconstruction)["test_mse"], errors.mean(), 1e-4)
    assert errors.mean() < 0.7 * pixels.var(0).mean()


def test_a_classifier_starts_from_all_but_the_last_layers(reconstruction, run):
    _, weights = from_run(Record.read(run), reconstruction, OwnParts())
    assert {name.split("/")[0] for name in weights} == {"backbone", "head"}
    assert {name.split("/")[1] for name in weights if name.startswith("head")} == {"primary"}


@pytest.mark.slow
def test_tuning_takes_the_least_error_and_compares_by_the_tasks_figures(tmp_path):
    config = tiny_config(changes=CHANGES | {"train.best_by": "mae"})
    tune = {"train.learning_rate": [1e-7, 0.01]}
    vary = {"model.routing": ["modified", "pooling"]}
    comparison = analysis.sweep(config, vary, tmp_path, tune=tune, data=DATA)
    row, _ = analysis.tables.results(comparison)
    assert row["train.learning_rate"] == 0.01
    assert row["test_mae"] == comparison.runs[0].summary["test_mae"]
    differences = {
        x["figure"]: x["difference"] for x in analysis.tables.intervals(comparison) if x["control"]
    }
    ours, control = (run.summary["test_mae"] for run in comparison.runs)
    assert differences["test_mae"] == pytest.approx(ours - control)
    assert "R2 against FLOPs" in analysis.report(comparison, tmp_path).read_text()


class Foreground(BaseTask):
    goals = {"wrong": -1}  # noqa: RUF012

    def loss(self, output, masks, default):
        return optax.sigmoid_binary_cross_entropy(output.scores, masks).mean((1, 2))

    def predict(self, scores):
        return scores > 0

    def metrics(self, masks, predictions, scores):
        return {"wrong": (masks != predictions).mean()}


@pytest.mark.slow
def test_a_task_of_ones_own_takes_masks_and_is_named_in_the_config(tmp_path):
    data = {name: (images, images[..., 0] > 128) for name, (images, _) in DATA.items()}
    config = tiny_config(changes=CHANGES | {"train.task": f"{__name__}:Foreground"})
    summary = capsjax.train(config, tmp_path, data=data)
    logged = {
        x["step"]: x["validation_wrong"] for x in read_metrics(tmp_path) if "validation_wrong" in x
    }
    assert logged[summary["checkpoint"]] == min(logged.values()) < max(logged.values())
    with pytest.raises(CapsjaxError, match="allow_import"):
        capsjax.load(tmp_path)
    model = capsjax.load(tmp_path, allow_import=True)
    assert summary["test_wrong"] == pytest.approx(
        (model.predict(IMAGES).values != data["test"][1]).mean()
    )
    assert analysis.report(analysis.Study(model, source=data)).exists()


@pytest.mark.parametrize(
    ("changes", "data", "cause"),
    [
        ({"data.balanced": True}, DATA, "data.balanced has no meaning"),
        ({"model.decoder": True}, DATA, "model.decoder has no meaning"),
        ({"model.test_flip": True}, UNLABELLED, "model.test_flip has no meaning"),
        ({"train.loss": "margin"}, DATA, "absolute_error, squared_error"),
        ({"train.best_by": "accuracy"}, DATA, "train.best_by.*r2"),
        ({"train.task": "multilabel"}, shapes(4), "one label an image"),
        ({"train.task": "regression"}, (IMAGES, np.ones(21)), "is 1 for every training image"),
        ({}, (IMAGES, 1e9 + PLACES[:, 1] * 1e4), "subtract an offset"),
        ({"train.task": "regression"}, (IMAGES, ["a"] * 21), "needs numbers"),
        ({"train.task": "classification"}, (IMAGES, None), "has no labels"),
    ],
)
def test_what_has_no_meaning_is_refused(changes, data, cause, tmp_path):
    with pytest.raises(CapsjaxError, match=cause):
        capsjax.train(tiny_config(changes=changes), tmp_path / "run", data=data)


def test_a_run_keeps_its_task_and_has_no_probabilities(regression, tmp_path):
    run = shutil.copytree(regression, tmp_path / "run")
    with pytest.raises(CapsjaxError, match=r"differs in train\.task"):
        capsjax.train(
            tiny_config(changes=CHANGES | {"train.task": "reconstruction"}), run, data=DATA
        )
    with pytest.raises(CapsjaxError, match="no classes"):
        capsjax.load(run).calibrate(source=DATA)
