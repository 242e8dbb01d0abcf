"""A run with a user's own parts does all that another does."""

import json
import shutil
import sys

import jax.export
import numpy as np
import optax
import pytest

import capsjax
from capsjax import CapsjaxError, analysis
from capsjax.cli import main
from capsjax.recipe.own_parts import OwnParts
from capsjax.runs.checkpoints import Checkpoints
from capsjax.runs.metrics import read_metrics
from tests.tiny import STEPS_PER_EPOCH, shapes, tiny_config
from tests.training import own_parts
from tests.training.runs import assert_identical, contents

OWN = own_parts.__name__
NAMED = {"model.backbone": f"{OWN}:Backbone", "model.width": None, "train.loss": f"{OWN}:loss"}
# It keeps a random key, an infinite best loss for a while, and reads the loss.
OPTIMIZER = optax.chain(
    optax.add_noise(1e-6, 0.5, jax.random.key(0)),
    optax.adam(0.02),
    optax.contrib.reduce_on_plateau(accumulation_size=8),
)


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.parametrize(
    ("changes", "objects"),
    [(NAMED, {}), ({}, {"network": own_parts.Network, "optimizer": OPTIMIZER})],
    ids=["named", "objects"],
)
def test_it_learns_resumes_predicts_reports_and_exports(changes, objects, pictures, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    summary = capsjax.train(tiny_config(pictures, changes), whole, **objects)
    assert summary["test_accuracy"] > 0.8
    for steps in (3, None):
        capsjax.train(tiny_config(pictures, changes | {"train.max_steps": steps}), parts, **objects)
    assert_identical(parts, whole)
    line = read_metrics(whole)[-1]
    assert ("learning_rate" in line) == (not objects)
    assert (min(line["loss"], line["validation_loss"]) > 3) == ("train.loss" in changes)

    with pytest.raises(SystemExit, match=r"imports nothing.*--allow-import"):
        main(["evaluate", str(whole)])
    model = capsjax.load(whole, allow_import=True)
    assert model.evaluate().accuracy == summary["test_accuracy"]
    for command in ("report", "export"):
        main([command, str(whole), "--allow-import"])
    page = (whole / "report.html").read_text()
    assert ("gives no capsule layers" in page) == bool(objects)
    assert 'alt="Evidence for the class"' in page
    exported = jax.export.deserialize(bytearray((whole / "model.jaxexport").read_bytes()))
    images, _ = shapes(2)
    np.testing.assert_allclose(exported.call(images), model.predict(images).scores, atol=1e-5)


@pytest.mark.slow
def test_a_task_decides_every_prediction_and_adds_its_figures(pictures, tmp_path, capsys):
    run, task = tmp_path / "run", own_parts.Shifted()
    capsjax.train(tiny_config(pictures, {"train.max_steps": 3}), run, task=task)
    with pytest.raises(CapsjaxError, match="its own task: pass that"):
        capsjax.train(tiny_config(pictures), run)
    main(["train", f"--workdir={run}", "--allow-import", "--config.train.max_steps=None"])
    summary, line = json.loads((run / "summary.json").read_text()), read_metrics(run)[-1]
    assert min(summary["test_accuracy"], line["accuracy"], line["validation_accuracy"]) > 0.6
    assert summary["metrics"] == ["error"]
    assert summary["test_error"] == pytest.approx(1 - summary["test_accuracy"])
    assert line["validation_error"] == pytest.approx(1 - line["validation_accuracy"])

    with pytest.raises(CapsjaxError, match=r"uses the task.*allow_import=True"):
        capsjax.load(run)
    study = analysis.Study(run, task=task)
    assert study.evaluation.metrics == {"error": summary["test_error"]}
    assert study.robustness["scale"][1] == summary["test_accuracy"]
    assert next(iter(analysis.tables.routing_effect(study)))["changed"] == 0
    assert np.mean(study.maps.predictions == study.shown.labels) > 0.6
    assert (
        "error"
        in analysis.report(study).with_name("report_tables").joinpath("metrics.csv").read_text()
    )
    (row,) = analysis.tables.metrics(analysis.compare(run))
    assert (row["metric"], row["test"]) == ("error", summary["test_error"])

    main(["export", str(run), "--allow-import"])
    capsys.readouterr()
    main(["predict", str(run), str(pictures / "test"), "--json", "--allow-import"])
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    right = [f"/{line['label']}/" in line["path"] for line in lines]
    assert np.mean(right) == summary["test_accuracy"]


def test_a_task_with_settings_is_never_built_again_without_them():
    class Weighted(own_parts.Shifted):
        def __init__(self, weight=1):
            self.weight = weight

    Weighted.__qualname__, Weighted.__module__ = "Shifted", OWN
    with pytest.MonkeyPatch.context() as patch:
        assert OwnParts(task=own_parts.Shifted()).names == {"task": f"{OWN}:Shifted"}
        patch.setattr(own_parts, "Shifted", Weighted)
        assert OwnParts(task=Weighted(2)).names == {"task": "Shifted"}


@pytest.mark.parametrize(
    ("methods", "words"),
    [
        ({"predict": lambda _, scores: scores.max(-1)}, "an integer for each example"),
        ({"predict": lambda _, scores: scores.argmax(0)}, r"of shape \(4,\)"),
        ({"predict": lambda _, scores: scores.argmax(-1) + 3}, "from 0 to 2, not 3"),
        ({"metrics": lambda *_: 0.5}, "a dict of numbers"),
        ({"metrics": lambda *_: {"by class": np.ones(3)}}, "a dict of numbers"),
        ({"metrics": lambda *_: {"accuracy": 1.0}}, "names other than accuracy"),
    ],
)
def test_a_task_of_the_wrong_form_is_named(methods, words):
    with pytest.raises(CapsjaxError, match=f"^Odd.*{words}"):
        own_parts.task_with(**methods).evaluate("abc", np.zeros(4, int), np.ones((4, 3), "f"))


@pytest.fixture(scope="module")
def own_run(pictures, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own") / "run"
    capsjax.train(tiny_config(pictures, {"train.max_steps": 1}), folder, network=own_parts.Network)
    return folder


def test_flaxs_batch_statistics_start_from_the_first_batch(own_run):
    weights = capsjax.load(own_run, allow_import=True).weights
    np.testing.assert_allclose(weights["body/norm/mean"], 5, atol=0.5)


def test_the_folder_alone_resumes_it_if_it_may_import(own_run, tmp_path):
    command = ["train", f"--workdir={shutil.copytree(own_run, tmp_path / 'run')}"]
    with pytest.raises(SystemExit, match=r"uses the network.*--allow-import"):
        main(command)
    main([*command, "--allow-import", "--config.train.max_steps=2"])
    assert Checkpoints(tmp_path / "run").steps() == [2, 1]


@pytest.mark.parametrize(
    ("section", "key"),
    [("model", "backbone"), ("model", "routing"), ("train", "loss"), ("", "network"), ("", "task")],
)
def test_nothing_is_imported_unasked(run, tmp_path, monkeypatch, section, key):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "unasked.py").write_text("raise SystemError")
    record = shutil.copytree(run, tmp_path / "run") / "config.json"
    content = json.loads(record.read_text())
    if section:
        content["config"][section][key] = "unasked:Part"
    else:
        content["own"] = {key: "unasked:Part"}
    record.write_text(json.dumps(content))
    assert len(analysis.compare("run").runs) == 1
    with pytest.raises(SystemExit, match="--allow-import"):
        main(["train", "--workdir=run"])
    if key == "loss":
        capsjax.load("run")
    else:
        with pytest.raises(CapsjaxError, match="allow_import=True"):
            capsjax.load("run")
    assert "unasked" not in sys.modules


def test_a_resume_needs_the_same_kinds_of_part(own_run, run, pictures):
    before = contents(own_run)
    with pytest.raises(CapsjaxError, match="its own network: pass that"):
        capsjax.train(tiny_config(pictures), own_run)
    with pytest.raises(CapsjaxError, match=f"its network is {OWN}:Network, not {OWN}:Bare"):
        capsjax.train(tiny_config(pictures), own_run, network=own_parts.Bare)
    with pytest.raises(CapsjaxError, match="no optimizer of yours"):
        capsjax.train(tiny_config(pictures), run, optimizer=optax.sgd(0.1))
    assert contents(own_run) == before


@pytest.mark.slow
def test_a_network_fine_tunes_from_its_own_kind_only(own_run, run, pictures, tmp_path):
    def start(source):
        config = tiny_config(pictures, {"train.max_steps": 1, "train.init_from": source, "seed": 5})
        capsjax.train(config, tmp_path, network=own_parts.Network, optimizer=optax.sgd(0.0))

    with pytest.raises(CapsjaxError, match="No layer of"):
        start(run)
    start(own_run)
    first, second = (
        capsjax.load(x, network=own_parts.Network).weights for x in (own_run, tmp_path)
    )
    np.testing.assert_array_equal(first["head/kernel"], second["head/kernel"])


def test_an_optimiser_that_remembers_its_start_gets_the_starting_weights(run, pictures, tmp_path):
    config = tiny_config(pictures, {"train.max_steps": 2, "train.init_from": run, "seed": 5})
    capsjax.train(config, tmp_path, optimizer=optax.contrib.schedule_free_sgd(1e-9))
    source, tuned = capsjax.load(run), capsjax.load(tmp_path)
    for name in source.blueprint.parameter_names:
        np.testing.assert_allclose(tuned.weights[name], source.weights[name], atol=1e-5)


@pytest.mark.slow
def test_only_runs_of_the_same_objects_are_seeds_of_one_setting(pictures, tmp_path):
    def network(spec, rngs):
        return own_parts.Network(spec, rngs)

    for seed, rate in enumerate((0.1, 0.1, 0.2)):
        for steps in (1, 2):  # plain descent has no state to resume with
            config = tiny_config(pictures, {"seed": seed, "train.max_steps": steps})
            capsjax.train(config, tmp_path / str(seed), network=network, optimizer=optax.sgd(rate))
    comparison = analysis.compare(tmp_path)
    assert [len(variant.runs) for variant in comparison.variants] == [2, 1]
    assert analysis.report(comparison, tmp_path).stat().st_size
    with pytest.raises(CapsjaxError, match="Load it in Python"):
        capsjax.load(tmp_path / "0", allow_import=True)


@pytest.mark.slow
def test_a_callback_sees_every_line_and_ends_the_run(run, pictures, tmp_path):
    def after_an_epoch(line):
        return line.pop("step") > STEPS_PER_EPOCH

    config, lines = tiny_config(pictures), []
    callbacks = [after_an_epoch, lines.append]
    summary = capsjax.train(config, tmp_path, callbacks=callbacks)
    assert lines == read_metrics(tmp_path)
    assert summary["steps"] == STEPS_PER_EPOCH + 1
    assert summary["test_accuracy"] == capsjax.load(tmp_path).evaluate().accuracy
    assert capsjax.train(config, tmp_path, callbacks=callbacks) == summary
    assert "ended_by" not in capsjax.train(config, tmp_path, callbacks=[lines.append])
    assert lines == read_metrics(tmp_path)
    assert_identical(tmp_path, run)


def test_a_callback_that_raises_loses_no_step(pictures, tmp_path):
    with pytest.raises(KeyError, match="validation_loss"):
        capsjax.train(tiny_config(pictures), tmp_path, callbacks=[lambda x: x["validation_loss"]])
    assert Checkpoints(tmp_path).steps() == [2]


@pytest.mark.parametrize(
    ("changes", "objects", "words"),
    [
        ({"model.backbone": f"{OWN}:Bakbone", "model.width": None}, {}, "Did you mean 'Backbone'"),
        ({"model.backbone": f"{OWN}:loss", "model.width": None}, {}, "subclass of flax.nnx.Module"),
        ({"train.loss": "no_such_module_here:loss"}, {}, "Cannot import the loss"),
        ({"train.loss": f"{OWN}:Backbone"}, {}, "must be a function"),
        ({"model.routing_options.squash": "sqash"}, {}, "Did you mean 'squash'"),
        ({"model.routing": "em", "model.capsule_dim": 5}, {}, "same square"),
        ({"model.routing": "self", "model.decoder": True}, {}, "decoder=True would do nothing"),
        (
            {"model.backbone": "convnet", "model.pretrained": "anywhere"},
            {},
            "needs model.backbone=resnet18",
        ),
        ({"train.init_from": "nowhere"}, {}, "not a run folder"),
        ({}, {"optimizer": optax.adam}, "Optax transformation"),
        ({"model.backbone": "vit_s"}, {}, "6 heads"),
        ({"model.backbone": "capsnet", "data.image_size": 16}, {}, "too small"),
        ({"data.crop_size": 20, "data.image_size": 16}, {}, "crop_size is 20"),
        ({"model.backbone": "resnet18", "model.pretrained": "./nowhere"}, {}, "is missing"),
        ({}, {"task": own_parts.Shifted}, "an instance of a subclass"),
        ({}, {"callbacks": print}, "list of functions"),
        ({}, {"network": "mine:Network"}, "function or class"),
        (
            {"model.pretrained": "anywhere"},
            {"network": own_parts.Network},
            "with your own network: unset it",
        ),
    ],
)
def test_a_mistake_is_found_before_the_data_is_read(changes, objects, words, tmp_path):
    with pytest.raises(CapsjaxError, match=words):
        capsjax.train(tiny_config("./no_such_data", changes), tmp_path, **objects)


@pytest.mark.parametrize(
    ("changes", "network", "words"),
    [
        (
            {"model.backbone": f"{OWN}:Flat", "model.width": None},
            None,
            r"feature map.*returns shape \(1, 6\)",
        ),
        (
            {"model.backbone": "flax.nnx:Linear", "model.width": None},
            None,
            r"as Class\(input_shape, \*, rngs\)",
        ),
        ({"train.loss": f"{OWN}:mean_loss"}, None, "a value for each example"),
        ({}, own_parts.Bare, "must return capsjax.models.Output"),
        ({}, own_parts.Transposed, r"scores must have axes \[batch, classes\]"),
        ({}, lambda spec, rngs: None, "must return a flax.nnx.Module"),
    ],
)
def test_a_part_of_the_wrong_form_is_named(changes, network, words, pictures, tmp_path):
    with pytest.raises(CapsjaxError, match=words):
        capsjax.train(tiny_config(pictures, changes), tmp_path, network=network)
    assert not contents(tmp_path)


def test_a_run_is_not_loaded_through_code_that_computes_something_else(pictures, tmp_path):
    def network(scale, sign=1):
        class Edited(own_parts.Network):
            def __call__(self, images):
                output = super().__call__(scale(images))
                return output._replace(scores=sign * output.scores)

        return Edited

    config = tiny_config(pictures, {"train.max_steps": 3})
    summary = capsjax.train(config, tmp_path, network=network(lambda x: 2 * x))
    refactored = capsjax.load(tmp_path, network=network(lambda x: x + x))
    assert refactored.evaluate().accuracy == summary["test_accuracy"]
    with pytest.raises(CapsjaxError, match=r"no longer gives the outputs.*remove 'probe'"):
        capsjax.load(tmp_path, network=network(lambda x: 1.9 * x))
    with pytest.raises(CapsjaxError, match="no longer gives the outputs"):
        capsjax.load(tmp_path, network=network(lambda x: 2 * x, -1))
    del summary["probe"]
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    assert capsjax.load(tmp_path, network=network(lambda x: x)).step == summary["checkpoint"]
