"""A run outlives changes to the shipped recipes and to the defaults."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

import capsjax
from capsjax.cli import main
from capsjax.layers.methods import METHODS
from capsjax.models.backbones import BACKBONES
from tests.tiny import TINY, shapes, tiny_config
from tests.training.runs import assert_identical, contents


@pytest.mark.slow
@pytest.mark.oldest
def test_the_work_folder_alone_resumes_reports_and_exports(run, pictures, tmp_path):
    source = shutil.copytree(pictures, tmp_path / "zdjęcia")
    flags = [f"--config.{key}={value}" for key, value in TINY.items()]
    flags += [f"--config.data.source={source}", "--config.train.max_steps=3"]
    workdir = f"--workdir={(folder := tmp_path / 'run')}"
    main(["train", "--config=quickstart", *flags, workdir])
    with pytest.raises(SystemExit, match="give --workdir alone"):
        main(["train", "--config=quickstart", workdir])
    main(["train", workdir, "--config.train.max_steps=None"])
    assert_identical(folder, run)
    for command, written in (("report", "report.html"), ("export", "model.jaxexport")):
        main([command, str(folder)])
        assert (folder / written).stat().st_size


@pytest.mark.parametrize(
    ("section", "key", "value", "message"),
    [
        ("model", "routing", "never:Imported", "add --allow-import"),
        ("data", "source", "a; rm x", "add '--config.data.source=a; rm x'"),
        ("data", "source", "some_builder", "add --config.data.source=some_builder"),
        ("data", "source", "/gone", "no longer at /gone.*--config.data.source"),
        ("data", "source", "", "trained on arrays"),
    ],
)
def test_what_the_folder_alone_cannot_give_is_asked_for(
    run, tmp_path, section, key, value, message
):
    record = shutil.copytree(run, tmp_path / "run") / "config.json"
    content = json.loads(record.read_text())
    content["config"][section][key] = value
    record.write_text(json.dumps(content))
    before = contents(tmp_path)
    with pytest.raises(SystemExit, match=message):
        main(["train", f"--workdir={record.parent}"])
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_run_records_its_defaults_and_keeps_them(tmp_path, monkeypatch):
    unset = {"model.primary_dim": None, "train.decay_rate": None}
    config = tiny_config(changes=unset | {"model.depth": 2, "train.max_steps": 1})
    images, labels = shapes(4)
    capsjax.train(config, tmp_path, data=(images, labels))
    layer = {"iterations": 3, "reading": "norm", "gain": 1.0, "shared": False, "init_scale": None}
    assert json.loads((tmp_path / "config.json").read_text())["resolved"] == {
        **{"model.width": 2, "model.primary_dim": 16, "model.window": 3},
        **{"train.loss": "margin", "train.decay_rate": 0.97, "train.learning_rate": 0.01},
        **{"data.balanced": False, "train.best_by": "accuracy"},
        **{"data.augment.shift": 0.0, "data.normalize": "per_image"},
        "hidden_layer": layer | {"squash": "squash", "init_length": 2.0},
        "class_layer": layer | {"squash": "exp_squash", "init_length": 0.1},
    }
    expected = capsjax.load(tmp_path).predict(images).scores

    others = {"iterations": 1, "window": 1, "hidden_options": {}, "class_options": {"gain": 5}}
    monkeypatch.setitem(METHODS, "modified", dataclasses.replace(METHODS["modified"], **others))
    monkeypatch.setattr(BACKBONES["convnet"], "primary_dim", 3)
    np.testing.assert_array_equal(capsjax.load(tmp_path).predict(images).scores, expected)


@pytest.mark.slow
def test_a_run_resumes_on_another_path_but_with_no_other_option(run, tmp_path):
    command = ["train", f"--workdir={shutil.copytree(run, tmp_path / 'run')}"]
    with pytest.raises(SystemExit, match="routing_options"):
        main([*command, "--config.model.routing_options.gain=2"])
    main([*command, "--config.model.routing_options.path=plain", "--config.train.epochs=5"])
    assert json.loads((tmp_path / "run/summary.json").read_text())["steps"] == 45
