"""Probabilities: how they are fitted, measured, stored and shown."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy import special

import capsjax
from capsjax import CapsjaxError
from capsjax.analysis import NotApplicable, Study, figures, tables
from capsjax.cli import main
from capsjax.runs.storage import read_json
from capsjax.tasks.calibration import Calibration, calibration_error
from tests.tiny import CLASSES, shapes


@pytest.fixture
def old(run, tmp_path):
    return shutil.copytree(run, tmp_path / "old", ignore=shutil.ignore_patterns("calibration.json"))


@pytest.mark.parametrize("scored", [special.expit, lambda x: special.softmax(4 * x, -1)])
def test_fitting_finds_the_true_probabilities(scored):
    random = np.random.default_rng(0)
    logits = 2 * random.standard_normal((4000, 5))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(-1)
    scores = scored(logits / 3)
    found = np.asarray(Calibration.fit(scores, labels)(scores))
    assert np.abs(found - special.softmax(logits, -1)).mean() < 0.01
    np.testing.assert_array_equal(found.argmax(-1), scores.argmax(-1))


def test_several_labels_are_calibrated_each_by_itself():
    random = np.random.default_rng(0)
    logits = 2 * random.standard_normal((4000, 3))
    labels = (random.random(logits.shape) < special.expit(logits - 1)).astype(int)
    scores = special.expit(logits / 2)
    found = Calibration.fit(scores, labels)(scores)
    assert np.abs(found - special.expit(logits - 1)).mean() < 0.01


def test_a_few_right_answers_give_no_certainty():
    scores = np.tile([[0.9, 0.1], [0.1, 0.9]], (5, 1))
    found = Calibration.fit(scores, scores.argmax(-1))(scores)
    assert found.max() == pytest.approx(10 / 11, abs=0.01)


def test_the_error_weighs_each_bin_by_its_claims():
    probabilities = np.array([[0.9, 0.1], [0.9, 0.1], [0.1, 0.9], [0.45, 0.55]])
    error = calibration_error(probabilities, np.array([0, 0, 0, 1]))
    assert error == pytest.approx(3 / 4 * (0.9 - 2 / 3) + 1 / 4 * 0.45)


@pytest.mark.slow
def test_one_command_gives_an_old_run_what_a_new_one_has(run, old):
    images = shapes(2)[0]
    assert capsjax.load(old).predict(images).probabilities is None
    with pytest.raises(NotApplicable, match="capsjax calibrate"):
        figures.reliability(Study(old))
    main(["calibrate", str(old)])
    ours, new = (capsjax.load(each).predict(images) for each in (old, run))
    np.testing.assert_allclose(ours.probabilities, new.probabilities, atol=1e-3)
    np.testing.assert_allclose(ours.probabilities.sum(1), 1, atol=1e-5)


def test_commands_and_the_report_agree_with_the_summary(run, pictures, capsys):
    error = json.loads((run / "summary.json").read_text())["test_calibration_error"]
    main(["evaluate", str(run), "--json"])
    assert json.loads(capsys.readouterr().out)["calibration_error"] == pytest.approx(
        error, abs=1e-4
    )
    gaps = [
        x["claims"] * abs(x["probability"] - x["frequency"]) for x in tables.reliability(Study(run))
    ]
    assert sum(gaps) / 21 == pytest.approx(error, abs=1e-4)
    main(["predict", str(run), str(pictures / "test/down/007.png"), "--json"])
    line = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert [*line["probabilities"]] == [*line["scores"]]
    assert sum(line["probabilities"].values()) == pytest.approx(1)


@pytest.mark.parametrize("split", ["train", "test"])
def test_only_held_out_pictures_calibrate(old, split):
    with pytest.raises(CapsjaxError, match=f"The {split} split cannot calibrate"):
        capsjax.load(old).calibrate(split)


@pytest.mark.parametrize("content", ['{"checkpoint": 999, "coefficients": [1, 1, 1, 1]}', "{", ""])
def test_a_stale_or_damaged_file_leaves_the_scores(old, content):
    (old / "calibration.json").write_text(content)
    assert capsjax.load(old).predict(shapes(1)[0]).probabilities is None
    capsjax.load(old).calibrate()
    assert capsjax.load(old).predict(shapes(1)[0]).probabilities.shape == (3, 3)


def test_a_users_file_of_that_name_is_kept(old):
    (old / "calibration.json").write_text("[[1, 0], [0, 1]]")
    with pytest.raises(CapsjaxError, match="would replace"):
        capsjax.train(capsjax.load(old).config, old)
    with pytest.raises(CapsjaxError, match="would replace"):
        capsjax.load(old).calibrate()


@pytest.mark.slow
def test_a_users_calibration_stands_while_its_checkpoint_does(run, tmp_path):
    run = shutil.copytree(run, tmp_path / "run")
    model, first = capsjax.load(run), read_json(run / "summary.json")
    model.calibrate()
    assert read_json(run / "summary.json") == first
    for index, image in enumerate(shapes(4, seed=5)[0]):  # with labels that are mostly wrong
        (folder := tmp_path / "held" / CLASSES[index % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{index}.png")
    model.calibrate(tmp_path / "held")
    assert read_json(run / "summary.json")["test_calibration_error"] is None

    (run / "summary.json").unlink()  # so that the run chooses and scores its checkpoint again
    second = capsjax.train(model.config, run)
    assert capsjax.load(run).calibration == model.calibration
    error = model.evaluate().calibration_error
    assert second["test_calibration_error"] == pytest.approx(error, abs=1e-4)
    assert error != pytest.approx(first["test_calibration_error"], abs=1e-3)


def test_other_weights_never_stand_in_for_the_chosen(run, tmp_path):
    run = shutil.copytree(run, tmp_path / "run")
    model = capsjax.load(run)
    (run / f"checkpoints/{model.step}/notes.json").write_text("")
    with pytest.raises(CapsjaxError, match=rf"Checkpoint {model.step} is corrupt.*summary\.json"):
        capsjax.load(run)
    (run / "summary.json").unlink()
    step = capsjax.train(model.config, run)["checkpoint"]
    assert capsjax.load(run).step == read_json(run / "calibration.json")["checkpoint"] == step


def test_one_class_does_not_replace_a_calibration(run, tmp_path):
    np.savez(tmp_path / "held.npz", images=shapes(2, seed=7)[0], labels=["down"] * 6)
    with pytest.raises(CapsjaxError, match="all have the same label"):
        capsjax.load(shutil.copytree(run, tmp_path / "run")).calibrate(tmp_path / "held.npz")
