"""A frozen backbone: its cached features, and the choice among recipes."""

import json
import re
import shutil

import numpy as np
import pytest

import capsjax
from capsjax import CapsjaxError
from capsjax.data import BatchOrder
from capsjax.runs.metrics import read_metrics
from capsjax.search import choose, plan, recipes
from results import probe
from tests.tiny import shapes, tiny_config

DATA = shapes(16, seed=5)
RECIPES = capsjax.load_config("photos").train.recipes


@pytest.fixture
def frozen(run, tmp_path, monkeypatch):
    monkeypatch.setenv("CAPSJAX_CACHE_DIR", str(tmp_path / "cache"))
    base = {"train.init_from": run, "model.freeze_backbone": True, "model.backbone": "auto"}
    base |= {"train.views": 1, "train.epochs": 1, "data.augment.pad": 0, "train.recipes": RECIPES}
    return lambda changes=None: tiny_config(changes=base | (changes or {}))


def computed(caplog):
    """How many images went through the backbone since the last call."""
    counts = re.findall(r"Running the backbone on (\d+)", caplog.text)
    caplog.clear()
    return sum(map(int, counts))


def losses(folder):
    return [line["loss"] for line in read_metrics(folder)]


@pytest.mark.slow
@pytest.mark.parametrize("test_flip", [False, True])
def test_cached_features_train_the_head_as_pictures_do(frozen, test_flip, tmp_path):
    view = {"model.test_flip": test_flip}
    summary = capsjax.train(frozen(view), tmp_path / "cached", data=DATA)
    capsjax.train(frozen(view | {"train.views": None}), tmp_path / "direct", data=DATA)
    np.testing.assert_allclose(losses(tmp_path / "cached"), losses(tmp_path / "direct"), rtol=1e-3)
    cached, direct = (read_metrics(tmp_path / x)[-1] for x in ("cached", "direct"))
    assert cached["validation_loss"] == pytest.approx(direct["validation_loss"], rel=1e-4)
    evaluation = capsjax.load(tmp_path / "cached").evaluate(source=DATA)
    assert evaluation.accuracy == summary["validation_accuracy"]


@pytest.mark.slow
def test_the_backbone_runs_once_for_each_picture_and_view(frozen, tmp_path, caplog):
    for place, (changes, count) in enumerate(
        [
            ({}, 48),
            ({"seed": 1, "model.routing": "pooling"}, 0),
            ({"data.augment.flip": True}, 36),
            ({"train.views": 2, "data.augment.shift": 0.1}, 36),
            ({"train.views": 2, "data.augment.shift": 0.2}, 36),
        ]
    ):
        capsjax.train(frozen(changes), tmp_path / str(place), data=DATA)
        assert computed(caplog) == count, changes


@pytest.mark.slow
def test_only_damaged_features_are_computed_again(frozen, tmp_path, caplog):
    capsjax.train(frozen(), tmp_path / "first", data=DATA)
    (path,) = (x for x in (tmp_path / "cache/features").iterdir() if not x.suffix)
    content = bytearray(path.read_bytes()[:-5])
    content[20] ^= 1
    path.write_bytes(content)
    caplog.clear()
    capsjax.train(frozen(), tmp_path / "second", data=DATA)
    assert computed(caplog) == 2
    assert losses(tmp_path / "second") == losses(tmp_path / "first")


def test_a_small_set_is_shuffled_afresh_within_a_long_epoch():
    order = BatchOrder(np.arange(10) % 2, 5, 0, min_steps=6)
    passes = np.concatenate([order.indices(step) for step in range(6)]).reshape(3, 10)
    assert order.steps_per_epoch == 6
    assert (np.sort(passes) == np.arange(10)).all()
    assert len({tuple(each) for each in passes}) == 3


@pytest.mark.parametrize(
    ("results", "choice"),
    [
        ({"frozen": (1.0, 0.1)}, "frozen"),
        ({"frozen": (0.95, 0.2), "mirrored": (0.95, 0.1)}, "mirrored"),
        ({"frozen": (0.95, 0.2), "mirrored": (0.93, 0.1)}, "frozen"),
        ({"frozen": (0.6, 0.5), "from_scratch": (0.9, 0.6)}, "from_scratch"),
        ({"frozen": (0.6, 0.5), "from_scratch": (0.4, 0.1), "mirrored": (0.7, 0.4)}, "mirrored"),
    ],
)
def test_a_recipe_is_tried_where_it_could_win(results, choice, frozen, run, tmp_path):
    def train(_, folder, **__):
        accuracy, loss = results[folder.name]
        folder.mkdir()
        shutil.copy(run / "config.json", folder)
        line = {"step": 1, "validation_loss": loss}
        (folder / "metrics.jsonl").write_text(json.dumps(line) + "\n")
        summary = {"checkpoint": 1, "validation_accuracy": accuracy, "validation_examples": 50}
        (folder / "summary.json").write_text(json.dumps(summary))
        return summary

    config = frozen({"train.choose": True, "data.augment.flip": True})
    notes = choose(config, recipes(config), tmp_path, train)
    assert notes == {"choice": choice, "trials": {name: x for name, (x, _) in results.items()}}


@pytest.mark.slow
def test_too_few_validation_pictures_choose_nothing(frozen, tmp_path, caplog):
    config = frozen({"train.choose": True, "data.augment.flip": True})
    summary = capsjax.train(config, tmp_path / "run", data=DATA)
    assert (summary["choice"], summary["trials"]) == ("frozen", {})
    assert "12 validation images are too few" in caplog.text
    assert not capsjax.load(tmp_path / "run").config.data.augment.flip


@pytest.mark.slow
def test_the_winner_is_an_ordinary_run_and_alone_scores_the_test(frozen, tmp_path):
    short = {
        "train.min_epoch_steps": 60,
        "data.image_size": 12,
        "data.crop_size": None,
        "model.width": 4,
    }
    shorter = {"train.recipes": (RECIPES[0], RECIPES[1] | short, RECIPES[2])}
    images, labels = shapes(44)
    tinted = images[..., :1] // 4 + (150 * np.eye(3)[order := np.arange(132) % 3])[:, None, None]
    data = {"train": (tinted.astype(np.uint8), order), "test": (images[:9], labels[:9])}
    config = frozen({"train.choose": True, "train.batch_size": 32} | shorter)
    folder = tmp_path / "run"
    summary = capsjax.train(config, folder, data=data)
    assert summary["choice"] == "from_scratch"
    assert summary["validation_accuracy"] == max(summary["trials"].values())
    assert summary["test_examples"] == 9
    assert not (folder / "trials").exists()
    assert capsjax.load(folder).evaluate(source=data).accuracy == summary["test_accuracy"]
    assert capsjax.train(config, folder, data=data) == summary


@pytest.mark.parametrize("name", ["notes.txt", "from_scratch/notes.txt"])
def test_a_users_folder_named_trials_is_kept(name, frozen, tmp_path):
    (mine := tmp_path / "run/trials" / name).parent.mkdir(parents=True)
    mine.write_text("mine")
    with pytest.raises(CapsjaxError, match=f"{name.split('/')[0]} is not a trial"):
        capsjax.train(frozen({"train.choose": True}), tmp_path / "run", data=DATA)
    assert mine.read_text() == "mine"


@pytest.mark.slow
def test_leftover_trials_do_not_cost_another_run_its_checkpoints(frozen, tmp_path):
    folder = tmp_path / "run"
    capsjax.train(frozen({"seed": 5}), folder, data=DATA)
    (folder / "summary.json").unlink()
    (folder / "trials").mkdir()
    with pytest.raises(CapsjaxError, match="differs in seed"):
        capsjax.train(frozen({"train.choose": True}), folder, data=DATA)


@pytest.mark.slow
def test_a_winner_that_ended_early_is_not_trained_on(frozen, tmp_path):
    config = frozen({"train.choose": True, "train.target_accuracy": 0.01})
    (hidden := tmp_path / "run/trials/.notes").parent.mkdir(parents=True)
    hidden.write_text("mine")
    summary = capsjax.train(config, tmp_path / "run", data=DATA)
    assert (summary["steps"], summary["planned_steps"]) == (2, 5)
    assert [*hidden.parent.iterdir()] == [hidden]


def test_the_runs_of_a_sweep_share_one_recipe(frozen):
    runs = plan(frozen({"train.choose": True, "data.augment.flip": True}), {"seed": [0, 1]})
    assert {(x.train.choose, x.data.augment.flip) for x in runs.values()} == {(False, False)}


def test_a_recipe_unsets_one_option_and_keeps_the_others(frozen):
    options = {"model.routing_options": {"gain": 0.1, "reading": "sum"}, "train.choose": True}
    named = recipes(frozen(options))
    assert list(named) == ["frozen", "from_scratch"]  # without flip, mirrored is frozen
    assert named["from_scratch"].model.routing_options == {"reading": "sum"}


def test_choosing_needs_recipes_with_names(frozen, tmp_path):
    with pytest.raises(CapsjaxError, match=r"without train\.recipes"):
        capsjax.train(frozen({"train.choose": True, "train.recipes": ()}), tmp_path, data=DATA)
    with pytest.raises(CapsjaxError, match="a word of its own"):
        frozen({"train.recipes": [{"name": "../elsewhere"}]})


def test_the_linear_probe_reads_the_features_of_every_image(frozen, tmp_path):
    (images, labels), (test, answers) = DATA, shapes(8, seed=6)
    np.savez(
        path := tmp_path / "a.npz", x_train=images, y_train=labels, x_test=test, y_test=answers
    )
    data = probe.features_of(frozen({"data.source": path, "data.validation_fraction": 0}), 2)
    assert len(probe.pooled(data.train)) == len(labels)
    assert len(probe.pooled(data.test)) == len(answers[::2])
