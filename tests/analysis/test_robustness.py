"""Affine changes and attacks, against what can be worked out by hand."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import capsjax
from capsjax import CapsjaxError, analysis
from capsjax.analysis import Study, compare, measure_robustness, tables, warps
from capsjax.analysis.attacks import Attacker
from capsjax.analysis.reports import notices
from capsjax.cli import main
from capsjax.data import PictureFormat, Preprocessing, Split
from capsjax.data.viewpoints import NEW_VIEW
from capsjax.models import Output
from capsjax.recipe.own_parts import OwnParts
from capsjax.runs.checkpoints import Checkpoint
from capsjax.runs.classifier import Classifier
from capsjax.runs.record import Record
from tests.tiny import shapes, tiny_config


def attacker(lead, pixels):
    """Of a network whose second class leads by `lead(pixels)`. That class is every label."""

    class Known(nnx.Module):
        def __init__(self, spec, rngs):
            pass

        def __call__(self, images):
            logits = 200 * lead(images.reshape(len(images), -1))[:, None] * jnp.array([[0, 1]])
            return Output(jax.nn.softmax(logits / 50), logits)

    images = np.uint8(np.round(255 * np.array(pixels))).reshape(-1, 1, 2, 1)
    config = tiny_config(changes={"train.loss": "margin"})
    record = Record(config, ("a", "b"), Preprocessing(PictureFormat(1, 2, 1), None, "unit"), "")
    classifier = Classifier(Path("no_run"), record, Checkpoint(1, {}, {}, {}), OwnParts(Known))
    return Attacker(classifier, Split(images, np.ones(len(images), np.int32)))


def test_a_linear_network_falls_where_it_must_though_its_loss_is_flat():
    # A step of ε narrows each gap by 2ε. At the widest, the margin loss has no gradient.
    pixels = [[0.5 + gap / 2, 0.5 - gap / 2] for gap in (-0.1, 0.1, 0.3, 0.7)]
    found = attacker(lambda x: x[:, 0] - x[:, 1], pixels).accuracies([0.2, 0.02, 0.1, 0.4])
    expected = {"0.02": 0.75, "0.1": 0.5, "0.2": 0.25, "0.4": 0}
    assert found == {f"{name}_{x}": y for name in ("fgsm", "pgd") for x, y in expected.items()}


def test_an_attack_stays_between_black_and_white():
    assert attacker(lambda x: x[:, 0] + 0.05, [[0.1, 0]]).accuracies([0.5])["pgd_0.5"] == 1


def test_pgd_finds_what_one_step_jumps_over():
    found = attacker(lambda x: jnp.abs(x[:, 0] - 0.6) - 0.02, [[0.5, 0]]).accuracies([0.3])
    assert found == {"fgsm_0.3": 1, "pgd_0.3": 0}


def test_affine_changes_span_the_protocols_ranges_and_keep_the_ink():
    picture = np.zeros((40, 40, 1), np.uint8)
    picture[12:28, 12:28] = 255
    random = np.random.RandomState(0)
    changed = np.array([warps.affine(picture, random)[..., 0] for _ in range(300)]) / 255
    areas = changed.sum((1, 2)) / 16**2
    assert 0.6 < areas.min() < 0.72
    assert 1.3 < areas.max() < 1.46
    for axis in (1, 2):
        centres = changed.sum(axis) @ np.arange(40) / changed.sum((1, 2))
        assert centres.min() < 11
        assert centres.max() > 28
    assert (warps.affine(np.full((8, 8, 3), 7, np.uint8), random) == 7).all()


def test_a_photograph_is_shifted_by_a_tenth_of_its_sides():
    picture = np.random.default_rng(0).integers(1, 100, (41, 61, 3), np.uint8)
    picture[19:22, 29:32] = 255
    random = np.random.RandomState(0)
    spots = [np.argwhere(warps.affine(picture, random)[..., 0] > 200).mean(0) for _ in range(200)]
    assert np.min(spots, 0) == pytest.approx([20 - 4.1, 30 - 6.1], abs=1)
    assert np.max(spots, 0) == pytest.approx([20 + 4.1, 30 + 6.1], abs=1)


@pytest.mark.slow
def test_new_views_are_scored_apart(run):
    study = Study(run, sample=2)
    is_new = np.arange(len(study.split)) < 6
    labels = np.where(
        is_new & (np.arange(21) % 2 == 0), (study.predictions + 1) % 3, study.predictions
    )
    study.split = dataclasses.replace(study.split, labels=labels, attributes={NEW_VIEW: is_new})
    found = measure_robustness(study, [])
    assert (found["familiar_views"], found["new_views"]) == (1, 0.5)


@pytest.mark.slow
def test_the_figures_stay_with_the_weights_and_reach_a_comparison(run, tmp_path, capsys, caplog):
    run = shutil.copytree(run, tmp_path / "run")
    main(["robustness", str(run), "--epsilons=0.5,0.01", "--sample=6"])
    assert "pgd_0.5" in capsys.readouterr().out
    assert "a sample of 6 of 21" in caplog.text
    main(["compare", str(run), "--robustness", f"--output={tmp_path}"])
    (row,), summary = (
        tables.robustness(compare(run)),
        json.loads((run / "summary.json").read_text()),
    )
    assert row["clean"] == summary["test_accuracy"]
    assert row["sample"] >= row["fgsm_0.01"] >= row["pgd_0.01"] > row["pgd_0.5"] == 0
    assert r"pgd\_0.01" in (tmp_path / "comparison_tables/robustness.tex").read_text()

    (run / "summary.json").write_text(json.dumps(summary | {"checkpoint": 10**6}))
    assert compare(run).runs[0].robustness == {}


def test_figures_that_cannot_be_kept_are_printed(run, tmp_path, capsys, caplog, monkeypatch):
    run = shutil.copytree(run, tmp_path / "run")
    monkeypatch.setattr(analysis, "measure_robustness", lambda *_: {"pgd_0.3": 0.25})
    main(["robustness", str(run)])
    assert compare(run).runs[0].robustness["figures"] == {"pgd_0.3": 0.25}
    (run / ".robustness.json.new").mkdir()
    main(["robustness", str(run)])
    assert capsys.readouterr().out.count("25.00%") == 2
    assert "only printed" in caplog.text


def test_a_comparison_warns_of_other_images_and_strengths(run, tmp_path, monkeypatch):
    runs = [shutil.copytree(run, tmp_path / name) for name in "ab"]
    monkeypatch.setattr(analysis, "measure_robustness", lambda _, x: {f"pgd_{x[0]}": 0.25})

    def warnings(*arguments):
        for folder, argument in zip(runs, arguments, strict=True):
            main(["robustness", str(folder), argument])
        return " ".join(x for x in notices(compare(runs)) if "Robustness" in x)

    assert not warnings("test", "test")
    assert "on the train split, not on the test split" in warnings("train", "train")
    assert "different strengths" in warnings("--epsilons=0.1", "--epsilons=0.2")


def test_a_bad_strength_or_a_file_of_the_users_is_refused(run, study, tmp_path):
    with pytest.raises(CapsjaxError, match=r"For 8 grey levels, give 0\.031"):
        measure_robustness(study, [8])
    run = shutil.copytree(run, tmp_path / "run")
    with pytest.raises(SystemExit, match="Cannot read --epsilons"):
        main(["robustness", str(run), "--epsilons=8/255"])
    (run / "robustness.json").write_text("mine")
    with pytest.raises(SystemExit, match="not as capsjax wrote it"):
        main(["robustness", str(run)])


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_new_run_does_not_inherit_a_former_one_s_figures(is_ours, tmp_path):
    former = {"checkpoint": 1, "protocol": {}, "figures": {"clean": 1}} if is_ours else {"mine": 1}
    (path := tmp_path / "robustness.json").write_text(json.dumps(former))
    capsjax.train(tiny_config("", {"train.max_steps": 1}), tmp_path, data=shapes(8))
    assert path.exists() != is_ours
