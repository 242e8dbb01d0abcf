import json
import logging
import shutil

import numpy as np
import pytest

import capsjax
from capsjax import CapsjaxError
from capsjax.runs.checkpoints import Checkpoints
from capsjax.runs.metrics import read_metrics
from capsjax.tasks import Task
from capsjax.tasks.evaluation import Evaluation
from capsjax.training import memory
from tests.tiny import CLASSES, STEPS_PER_EPOCH, shapes, tiny_config, write_pictures
from tests.training.runs import latest

LAST_STEP = 4 * STEPS_PER_EPOCH


def test_the_summary(run):
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["steps"], summary["resumed_from"]) == (LAST_STEP, None)
    assert [summary[f"{x}_examples"] for x in ("train", "validation", "test")] == [72, 24, 21]
    assert summary["test_accuracy"] > 0.6
    assert summary["seconds_per_step"] > 0
    assert {name: row["examples"] for name, row in summary["test_per_class"].items()} == (
        dict.fromkeys(CLASSES, 7)
    )


def test_the_log_has_every_logged_step_and_each_epochs_validation(run):
    lines = read_metrics(run)
    steps = [s for s in range(1, LAST_STEP + 1) if s % 2 == 0 or s % STEPS_PER_EPOCH == 0]
    assert [line["step"] for line in lines] == steps
    assert [line["epoch"] for line in lines if "validation_loss" in line] == [1, 2, 3, 4]
    assert not any("test_accuracy" in line for line in lines)
    assert lines[-1]["loss"] < lines[0]["loss"] / 2
    (events,) = run.glob("events.out.tfevents.*")
    assert events.read_bytes().count(b"validation_accuracy") == 4


@pytest.mark.slow
@pytest.mark.parametrize(("best_by", "epoch"), [("accuracy", 2), ("loss", 4)])
def test_which_figure_chooses_the_checkpoint(best_by, epoch, pictures, tmp_path):
    lines = []

    class BestInTheSecondEpoch(Task):
        def evaluate(self, class_names, labels, scores):
            is_second = sum("validation_loss" in line for line in lines) == 1
            return Evaluation.of(class_names, labels, labels if is_second else 0 * labels)

    config = tiny_config(pictures, {"train.best_by": best_by})
    summary = capsjax.train(config, tmp_path, task=BestInTheSecondEpoch(), callbacks=[lines.append])
    losses = [line["validation_loss"] for line in lines if "validation_loss" in line]
    assert np.argmin(losses) == 3
    assert summary["checkpoint"] == epoch * STEPS_PER_EPOCH


@pytest.mark.slow
def test_the_best_epoch_on_validation_is_kept_scored_and_loaded(tmp_path):
    images, labels = shapes(8, seed=2)
    # The better the network learns, the worse it does on these.
    data = {"train": shapes(24), "validation": (images, (labels + 1) % 3)}
    summary = capsjax.train(tiny_config(), tmp_path, data=data | {"test": shapes(5, seed=1)})
    epochs = [line for line in read_metrics(tmp_path) if "validation_loss" in line]
    best = max(epochs, key=lambda line: (line["validation_accuracy"], -line["validation_loss"]))
    assert summary["checkpoint"] == best["step"] < LAST_STEP
    assert summary["validation_accuracy"] == best["validation_accuracy"]
    assert Checkpoints(tmp_path).steps() == [LAST_STEP, 35, best["step"]]
    assert capsjax.load(tmp_path).step == best["step"]
    (tmp_path / "summary.json").unlink()
    assert capsjax.load(tmp_path).step == best["step"]


@pytest.mark.slow
def test_the_test_split_chooses_nothing(tmp_path):
    images, labels = shapes(8, seed=2)
    data = {"train": shapes(24), "test": (images, (labels + 1) % 3)}
    changes = {"data.validation_fraction": 0, "train.log_test": True}
    summary = capsjax.train(tiny_config(changes=changes), tmp_path, data=data)
    curve = [line["test_accuracy"] for line in read_metrics(tmp_path) if "test_loss" in line]
    assert summary["checkpoint"] == capsjax.load(tmp_path).step == LAST_STEP
    assert summary["test_accuracy"] == curve[-1] < max(curve)


@pytest.mark.slow
def test_fewer_pictures_than_a_batch_and_a_class_of_one(tmp_path):
    images, labels = (array[[0, 1, 2, 3, 6]] for array in shapes(3))
    changes = {"data.balanced": True, "data.validation_fraction": 0}
    summary = capsjax.train(tiny_config(changes=changes), tmp_path, data=(images, labels))
    assert (summary["steps"], summary["train_examples"], summary["test_accuracy"]) == (4, 5, None)


def test_a_run_that_predicts_one_class_warns(tmp_path, caplog):
    data = (np.zeros((12, 12, 12, 3), np.uint8), np.arange(12) % 3)
    capsjax.train(tiny_config(changes={"train.max_steps": 1}), tmp_path, data=data)
    assert "predicts one class" in caplog.text


def test_a_batch_that_does_not_divide_is_refused(tmp_path, pictures):
    with pytest.raises(CapsjaxError, match=r"\(7\) does not divide among 2 devices.*such as 8"):
        capsjax.train(tiny_config(pictures, {"train.batch_size": 7}), tmp_path / "run")


def test_a_model_that_cannot_fit_is_refused_before_it_is_allocated(tmp_path):
    sizes = {"model.capsules": 4096, "model.primary_dim": 1024, "model.capsule_dim": 1024}
    config = tiny_config(changes={"model.backbone": "capsnet", **sizes})
    with pytest.raises(CapsjaxError, match=r"needs at least .* GB.*model.backbone=convnet"):
        capsjax.train(config, tmp_path / "run", data=shapes(4, side=40))
    assert not (tmp_path / "run").exists()


def test_a_steps_temporaries_count_towards_its_memory(tmp_path, run, pictures, monkeypatch):
    needed = json.loads((run / "summary.json").read_text())["step_memory_bytes"]
    monkeypatch.setattr(memory, "device_memory", lambda: needed - 1)
    with pytest.raises(CapsjaxError, match="needs at least"):
        capsjax.train(tiny_config(pictures), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("classes", [CLASSES, ("x", "y", "z")])
def test_fine_tuning_renews_the_class_layer_only_for_other_classes(tmp_path, run, classes, caplog):
    source = shutil.copytree(run, tmp_path / "source")
    changes = {"train.init_from": source, "model.freeze_backbone": True, "train.max_steps": 1}
    changes |= {"train.learning_rate": 1e-9, "data.normalize": "unit", "seed": 1}
    with caplog.at_level(logging.INFO):
        capsjax.train(
            tiny_config(write_pictures(tmp_path / "new", classes), changes), tmp_path / "r"
        )
    shutil.rmtree(source)
    before, after = capsjax.load(run), latest(tmp_path / "r").weights
    for name, array in before.weights.items():
        if name.startswith("backbone/"):  # frozen, statistics and all
            np.testing.assert_array_equal(after[name], array)
        elif name in before.blueprint.parameter_names:
            is_new = name.startswith("head/classes/") and classes != CLASSES
            assert np.allclose(after[name], array, atol=1e-6) != is_new
    assert capsjax.load(tmp_path / "r").preprocessing.normalize == "per_image"
    assert f"New layers: {'none' if classes == CLASSES else 'head/classes'}." in caplog.text


def test_fine_tuning_another_backbone_is_refused(tmp_path, run, pictures):
    with pytest.raises(CapsjaxError, match="do not fit this network: backbone/"):
        capsjax.train(tiny_config(pictures, {"train.init_from": run, "model.width": 3}), tmp_path)


@pytest.mark.parametrize(("seconds", "expected"), [(0.0, [2, 4, 6, 7]), (3600.0, [7])])
def test_by_default_the_clock_says_when_to_save(tmp_path, pictures, monkeypatch, seconds, expected):
    saved, save = [], Checkpoints.save
    monkeypatch.setattr("capsjax.training.loop._SAVE_SECONDS", seconds)
    monkeypatch.setattr(Checkpoints, "save", lambda to, x: (saved.append(x.step), save(to, x)))
    changes = {"train.checkpoint_every": None, "train.max_steps": 7}
    capsjax.train(tiny_config(pictures, changes), tmp_path)
    assert saved == expected


@pytest.mark.slow
def test_a_run_ends_at_its_target_accuracy_and_goes_on_to_a_higher_one(pictures, tmp_path):
    def trained(target, **changes):
        return capsjax.train(
            tiny_config(pictures, {"train.target_accuracy": target} | changes), tmp_path
        )

    first = trained(0.5)
    *before, last = (line["validation_accuracy"] for line in read_metrics(tmp_path))
    assert max(before, default=0) < 0.5 <= last == first["validation_accuracy"]
    assert (first["ended_by"], first["checkpoint"]) == ("train.target_accuracy", first["steps"])
    assert trained(0.5) == first
    (tmp_path / "summary.json").unlink()
    assert trained(0.5)["steps"] == first["steps"]
    assert trained(1.0)["steps"] > first["steps"]


def test_a_target_needs_validation_data(pictures, tmp_path):
    changes = {"train.target_accuracy": 0.9, "data.validation_fraction": 0.0}
    with pytest.raises(CapsjaxError, match="needs validation data"):
        capsjax.train(tiny_config(pictures, changes), tmp_path)
