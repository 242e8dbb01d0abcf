import csv
import json
import re
import subprocess
import sys

import pytest

from capsjax.cli import main, parse
from capsjax.cli.parsing import config_from
from tests.tiny import CLASSES, TINY

COMMANDS = ("train", "inspect", "predict", "evaluate", "export", "report", "compare")


def printed(capsys, *arguments):
    main([str(argument) for argument in arguments])
    return capsys.readouterr().out


def modules_after(code):
    code += "\nimport sys; print(*{name.partition('.')[0] for name in sys.modules})"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_help_imports_no_library():
    code = "from capsjax.cli import main\ntry: main(['--help'])\nexcept SystemExit: pass"
    assert not {"jax", "numpy"} & modules_after(code)


def test_routing_imports_only_jax():
    heavy = {"flax", "optax", "orbax", "matplotlib", "tensorflow_datasets", "ml_collections"}
    assert not heavy & modules_after("import capsjax.routing, capsjax.conv, capsjax.losses")


@pytest.mark.parametrize("command", COMMANDS)
def test_each_commands_help_shows_an_example(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"example:\n  capsjax {command} " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train", "required: --config"),
        ("train --confg=quickstart", "Did you mean '--config'"),
        ("train --config=quickstart --work-dir=x", "Did you mean '--workdir'"),
        ("train --config=quickstart --data=x", "--config.data.source"),
        ("train --config=quickstart stray", "Unrecognized arguments: stray"),
        ("train --config=quikstart", "Did you mean 'quickstart'"),
        ("train --config.train.epoch 3 --config=quickstart", "Did you mean 'train.epochs'"),
        ("train --config=quickstart --config.model.decoder", "needs a value"),
        ("train --config=quickstart --config.model.routing=protocaps", "Did you mean 'prototype'"),
        ("train --config=quickstart --config.data.source=gtsbr", "gtsrb"),
        ("train --config=photos", "Set data.source"),
        ("train --config=quickstart --processes=2", "all three"),
        ("predict nowhere a.png", "nowhere is not a run folder"),
        ("predict run a.png --top=0", "at least 1"),
        ("predict run a.png --config.seed=1", "Unknown option '--config.seed'"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_run(line, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=f"^Error: .*{re.escape(message)}") as raised:
        main(line.split())
    assert "\n" not in str(raised.value)
    assert not list(tmp_path.glob("runs/*"))


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--config.model.routing=uniform", {"gain": 0.1}),
        ("--config.model.routing=dynamic", {}),
        ("--config.model.routing=pooling", {}),
        ("--config.model.routing=tests.own_routings:GatedRouting", {}),
        ("--config.model.routing=em --config.model.routing_options.gain=2", {"gain": 2}),
    ],
)
def test_another_routing_inherits_only_the_options_that_it_takes(flags, options):
    config = config_from(parse(["train", "--config=photos", *flags.split()]))
    assert config.model.routing_options == options


def test_predict_in_each_format(run, pictures, capsys):
    arguments = ("predict", run, pictures / "test" / "down", pictures / "test/square/020.png")
    lines = [json.loads(line) for line in printed(capsys, *arguments, "--json").splitlines()]
    assert len(lines) == 8
    for line in lines:
        assert sorted(line["scores"]) == list(CLASSES)
        assert line["label"] == max(line["scores"], key=line["scores"].get)
    rows = list(csv.DictReader(printed(capsys, *arguments, "--csv", "--top=2").splitlines()))
    assert list(rows[0]) == ["path", "label", "score", "label_2", "score_2"]
    assert [(x["path"], x["label"]) for x in rows] == [(x["path"], x["label"]) for x in lines]
    assert f"{lines[0]['path']}: {lines[0]['label']} (0." in printed(capsys, *arguments)


def test_evaluate(run, capsys):
    found = json.loads(printed(capsys, "evaluate", run, "--json"))
    assert found["accuracy"] == json.loads((run / "summary.json").read_text())["test_accuracy"]
    assert found["interval"][0] < found["accuracy"] <= found["interval"][1]
    assert "on 24 images (95% interval" in printed(capsys, "evaluate", run, "validation")


def test_inspect_foretells_the_run(run, pictures, capsys):
    config = [f"--config.{key}={value}" for key, value in TINY.items()]
    text = printed(
        capsys, "inspect", "--config=quickstart", *config, "--config.data.source", pictures
    )
    summary = json.loads((run / "summary.json").read_text())
    assert re.search(r"square +24 +8 +7\nall +72 +24 +21", text)
    assert re.search(r"Primary capsules +8 \(2 x 2 x 2\) of dimension 4", text)
    assert re.search(f"Parameters +{summary['parameters']:,}", text)
    assert re.search(f"Step memory +{summary['step_memory_bytes'] / 1e6:.1f} MB", text)
