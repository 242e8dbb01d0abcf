"""`capsjax compare --tune`: validation data chooses each row's value."""

import dataclasses
import json
import shutil

import numpy as np
import optax
import pytest

import capsjax
from capsjax import CapsjaxError, search
from capsjax.analysis import compare, sweep, tables
from capsjax.cli import main
from capsjax.config.overrides import override
from capsjax.recipe.own_parts import OwnParts
from capsjax.runs.checkpoints import Checkpoints
from capsjax.runs.record import Record
from capsjax.runs.siblings import check_same_measure
from capsjax.training.resuming import OtherRun
from tests.analysis.fakes import OWN, write_run
from tests.tiny import CLASSES, TINY, shapes, tiny_config

RATE = "train.learning_rate"
# Each seed's validation accuracy. None diverges. The first seed alone would choose otherwise.
ACCURACIES = {
    ("dynamic", 0.1): (0.9, 0.5),
    ("dynamic", 0.2): (0.8, 0.8),
    ("dynamic", 0.3): (1.0, None),
    ("pooling", 0.1): (0.7, 0.7),
    ("pooling", 0.2): (0.6, 0.6),
    ("pooling", 0.3): (0.9, 0.8),
}


@pytest.fixture
def scored(run, monkeypatch):
    """Makes up the runs, and lists those that are scored on the test split."""
    found = []

    def train(config, folder, is_trial=False, notes=None, **_):
        setting = config.model.routing, config.train.learning_rate
        if (accuracy := ACCURACIES[setting][config.seed]) is None:
            raise CapsjaxError("It diverged.")
        if not is_trial:
            found.append((*setting, config.seed))
            summary = json.loads((folder / "trials" / notes["choice"] / "summary.json").read_text())
            (folder / "summary.json").write_text(json.dumps(summary | notes))
        elif not folder.exists():
            changes = {"model.routing": setting[0], RATE: setting[1], "seed": config.seed}
            write_run(run, folder, changes, validation_accuracy=accuracy)
            shutil.copy(run / "image_hashes.npz", folder)

    monkeypatch.setattr(search, "train_one", train)
    return found


def test_each_row_takes_its_best_mean_and_chooses_again_among_more_values(scored, tmp_path):
    vary = {"model.routing": ["dynamic", "pooling"], "seed": [0, 1]}
    comparison = sweep(tiny_config(), vary, tmp_path, tune={RATE: [0.1, 0.2]})
    chosen = [(row["setting"], row[RATE], row["seeds"]) for row in tables.results(comparison)]
    assert chosen == [("dynamic", 0.2, 2), ("pooling", 0.1, 2)]
    assert comparison.control_of(comparison.variants[0]).name == "pooling"
    assert scored == [(name, rate, seed) for name, rate, _ in chosen for seed in (0, 1)]

    scored.clear()
    (stale := tmp_path / "routing=pooling,seed=0,learning_rate=tuned/robustness.json").touch()
    comparison = sweep(tiny_config(), vary, tmp_path, tune={RATE: [0.1, 0.2, 0.3]})
    assert scored == [("pooling", 0.3, 0), ("pooling", 0.3, 1)]
    assert not stale.exists()
    assert list(comparison.failures.values()) == ["It diverged."]
    assert [row[RATE] for row in tables.results(compare(tmp_path))] == [0.2, 0.3]
    trials = {"learning_rate=0.1": 0.7, "learning_rate=0.2": 0.8}
    assert comparison.runs[0].summary["trials"] == pytest.approx(trials)


def test_rows_that_share_a_trial_still_choose_apart(run, tmp_path, monkeypatch):
    accuracies = {("pooling", None): 0.7, ("dynamic", 1): 0.6, ("dynamic", 3): 0.9}
    chosen = []

    def train(config, folder, is_trial=False, **_):
        setting = config.model.routing, config.model.iterations
        if is_trial:
            write_run(run, folder, {}, validation_accuracy=accuracies[setting])
            shutil.copy(run / "image_hashes.npz", folder)
        else:
            chosen.append(setting)

    monkeypatch.setattr(search, "train_one", train)
    vary, tune = {"model.iterations": [1, 3]}, {"model.routing": ["pooling", "dynamic"]}
    search.search(tiny_config(), vary, tune, tmp_path, None, OwnParts())
    assert chosen == [("pooling", None), ("dynamic", 3)]


@pytest.mark.parametrize("key", ["data.label_column", "data.group_column", "data.unknown_labels"])
def test_a_key_that_changes_the_validation_data_is_not_tuned(key):
    with pytest.raises(CapsjaxError, match="cannot be tuned"):
        search.plan(tiny_config(), {}, {key: ["drop", "class"]})


def test_a_loss_that_was_not_logged_breaks_no_tie(run, tmp_path, monkeypatch):
    def train(config, folder, is_trial=False, **_):
        if is_trial:  # the second ends within an epoch, as train.max_steps may make it
            ending = {"checkpoint": 1} if config.train.learning_rate == 0.2 else {}
            write_run(run, folder, {RATE: config.train.learning_rate}, **ending)
            shutil.copy(run / "image_hashes.npz", folder)

    monkeypatch.setattr(search, "train_one", train)
    (winner,), _ = search.search(tiny_config(), {}, {RATE: [0.1, 0.2]}, tmp_path, None, OwnParts())
    assert Record.read(winner).config.train.learning_rate == 0.1


def test_a_winner_that_has_trained_on_is_not_replaced(scored, tmp_path):
    vary, tune = {"model.routing": ["dynamic", "pooling"]}, {RATE: [0.1, 0.2]}
    winner = sweep(tiny_config(), vary, tmp_path, tune=tune).runs[0]
    longer = {key: x for key, x in winner.summary.items() if key != "choice"} | {"steps": 999}
    (winner.folder / "summary.json").write_text(json.dumps(longer))
    failures = sweep(tiny_config(), vary, tmp_path, tune=tune).failures
    assert "has trained on since it was chosen" in failures[winner.folder]
    assert json.loads((winner.folder / "summary.json").read_text()) == longer


@pytest.mark.slow
def test_a_winner_whose_further_training_was_interrupted_is_not_replaced(pictures, tmp_path):
    config, tune = tiny_config(pictures, {"train.max_steps": 2}), {RATE: [0.01, 0.02]}
    (winner,), _ = search.search(config, {}, tune, tmp_path, None, OwnParts())
    (winner / "summary.json").unlink()  # as if its test had been interrupted
    config = override(config, {"train.max_steps": 3})
    assert search.search(config, {}, tune, tmp_path, None, OwnParts()) == ([winner], {})
    capsjax.train(override(Record.read(winner).config, {"train.max_steps": 4}), winner)
    (winner / "summary.json").unlink()
    _, failures = search.search(config, {}, tune, tmp_path, None, OwnParts())
    assert "has trained on since it was chosen" in failures[winner]
    assert Checkpoints(winner).steps()[0] == 4


@pytest.mark.slow
@pytest.mark.parametrize("made", ["model.jaxexport", "calibration.json"])
def test_a_winner_is_not_replaced_under_what_was_made_from_it(made, pictures, tmp_path):
    def tuned(steps):
        config = tiny_config(pictures, {"train.max_steps": steps})
        return search.search(config, {}, {RATE: [0.01, 0.02]}, tmp_path, None, OwnParts())

    (winner,), _ = tuned(2)
    if made == "calibration.json":
        images, labels = shapes(10, seed=7)
        np.savez(tmp_path / "new.npz", x=images, y=np.array(CLASSES)[labels])
        capsjax.load(winner).calibrate(tmp_path / "new.npz")
    else:
        main(["export", str(winner)])
    content = (winner / made).read_bytes()
    assert tuned(2) == ([winner], {})
    assert f"{made} belong" in tuned(3)[1][winner]
    assert (winner / made).read_bytes() == content
    (winner / made).unlink()
    assert tuned(3) == ([winner], {})
    assert tuned(4) == ([winner], {})
    assert capsjax.load(winner).config.train.max_steps == 4


def test_a_row_without_the_tuned_key_has_no_trials():
    vary, tune = {"model.routing": ["dynamic", "pooling"]}, {"model.iterations": [1, 2]}
    assert list(search.plan(tiny_config(), vary, tune)) == [
        "routing=dynamic,iterations=tuned,seed=0/trials/iterations=1",
        "routing=dynamic,iterations=tuned,seed=0/trials/iterations=2",
        "routing=pooling,seed=0",
    ]


def test_tuning_is_refused_without_validation_data_or_a_meaning(tmp_path):
    config, tune = tiny_config("", {"data.validation_fraction": 0}), {RATE: [0.1, 0.2]}
    with pytest.raises(CapsjaxError, match=r"there is none: raise data\.validation_fraction"):
        sweep(config, {}, tmp_path, tune=tune, data=shapes(8))
    with pytest.raises(CapsjaxError, match="no meaning with your own optimizer"):
        sweep(config, {}, tmp_path, tune=tune, optimizer=optax.sgd(0.1))
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_one_command_tunes_a_routing_and_the_control_into_a_table(pictures, tmp_path):
    settings = TINY | {"data.source": pictures, "train.epochs": 2, "train.log_test": True}
    command = [
        *("compare", "--config=quickstart", f"--workdir={tmp_path}", "--control=pooling"),
        *(f"--vary=model.routing={OWN},pooling", f"--tune={RATE}=1e-6,0.05"),
        *(f"--config.{key}={value}" for key, value in settings.items() if key != RATE),
    ]
    main(command)
    rows = json.loads((tmp_path / "comparison.json").read_text())["settings"]
    assert [row["config"] for row in rows] == [
        {"model.routing": name, RATE: 0.05} for name in (OWN, "pooling")
    ]
    assert RATE not in rows[0]
    assert (tmp_path / "comparison_tables/results.tex").read_text().count("& 0.05 ") == 2
    winner = rows[1]["runs"][0]
    assert capsjax.load(winner["folder"]).evaluate().accuracy == winner["test_accuracy"]
    assert winner["validation_accuracy"] == max(winner["trials"].values())
    trials = list(tmp_path.glob("*/trials/*"))
    assert len(trials) == 4
    for trial in trials:
        summary = json.loads((trial / "summary.json").read_text())
        assert {x for x in summary if x.startswith("test_") and summary[x]} == {"test_examples"}
        assert "test" not in (trial / "metrics.jsonl").read_text()

    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("summary.json")}
    main(command)
    assert {path: path.stat().st_mtime_ns for path in written} == written


@pytest.mark.slow
def test_a_tuning_with_own_parts_resumes_after_an_interruption(tmp_path):
    steps = []

    def interrupt(line):
        steps.append(line["step"])
        if len(steps) == 9:
            raise KeyboardInterrupt

    config, tune = tiny_config("", {"train.epochs": 1}), {"model.capsule_dim": [2, 4]}
    parts = {"optimizer": optax.adam(0.01), "augment": lambda key, batch: batch}
    parts |= {"data": shapes(32), "callbacks": [interrupt]}
    with pytest.raises(KeyboardInterrupt):
        sweep(config, {}, tmp_path, tune=tune, **parts)
    (run,) = sweep(config, {}, tmp_path, tune=tune, **parts).runs
    assert steps == [2, 4, 6, 8, 9, 2, 4, 6, 8, 6, 8, 9]  # from the second trial's step 5
    assert Record.read(run.folder).own.keys() == {"optimizer", "augment"}


@pytest.mark.slow
def test_the_folds_of_a_trained_run_with_code_of_its_own_are_pooled(tmp_path):
    changes = {"model.routing": OWN, "data.normalize": "per_channel", "data.folds": 2}
    config = tiny_config("", changes | {"train.max_steps": 1})
    summary = capsjax.train(config, tmp_path, data=shapes(12))
    (row,) = tables.cross_validation(compare(tmp_path))
    found = [row[x] for x in ("mean", "mean_low", "mean_high")]
    assert found == pytest.approx([summary["test_accuracy"], *summary["test_accuracy_interval"]])


def test_a_row_with_a_trial_of_other_code_is_not_chosen(scored, tmp_path, monkeypatch):
    def train(config, folder, train=search.train_one, **options):
        if (config.model.routing, config.train.learning_rate) == ("dynamic", 0.1):
            raise OtherRun("Your code has changed.")
        train(config, folder, **options)

    monkeypatch.setattr(search, "train_one", train)
    sweep(
        tiny_config(), {"model.routing": ["dynamic", "pooling"]}, tmp_path, tune={RATE: [0.1, 0.2]}
    )
    assert scored == [("pooling", 0.1, 0)]


@pytest.mark.slow
def test_starting_weights_that_change_the_validation_images_are_not_tuned(tmp_path):
    config, (images, labels) = tiny_config("", {"train.max_steps": 1}), shapes(30)
    capsjax.train(config, tmp_path / "start", data=(images[::2], labels[::2]))
    tune = {"train.init_from": ["None", str(tmp_path / "start")]}
    with pytest.raises(CapsjaxError, match="different validation images"):
        sweep(config, {}, tmp_path / "a", tune=tune, data=(images, labels))
    assert not [*tmp_path.glob("a/*/summary.json")]
    assert (
        len(sweep(config, {}, tmp_path / "b", tune=tune, data=(images[1::2], labels[1::2])).runs)
        == 1
    )


def test_different_losses_are_not_compared_with_each_other(run, tmp_path):
    trials = [write_run(run, tmp_path / x, {"train.loss": x}) for x in ("margin", "cross_entropy")]
    check_same_measure(trials)
    for trial in trials:
        record = Record.read(trial)
        config = override(record.config, {"train.best_by": "loss"})
        targets = dataclasses.replace(record.targets, goals={})
        dataclasses.replace(record, config=config, targets=targets).write(trial)
    with pytest.raises(CapsjaxError, match="different losses"):
        check_same_measure(trials)


def test_a_row_names_no_single_seed_and_shows_a_none_that_won(run, tmp_path):
    for seed in (0, 1):
        write_run(run, tmp_path / f"seed={seed}", {"seed": seed})
        changes = {"seed": seed, "train.clip_norm": 1.0}
        write_run(
            run,
            tmp_path / f"seed={seed},ema=tuned",
            changes,
            tuned=["train.clip_norm", "train.ema"],
        )
    rows = {x["setting"]: x["train.ema"] for x in tables.results(compare(tmp_path))}
    assert rows == {"default": None, "ema=tuned": "None"}
