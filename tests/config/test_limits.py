"""Every number has a limit, which binds new work alone."""

import itertools
import json
import re
import shutil
from pathlib import Path

import pytest

import capsjax
from capsjax import CapsjaxError
from capsjax.cli import main
from capsjax.config import Config, validate
from capsjax.config.validation import LIMITS, flatten, type_of
from capsjax.recipe.optimizers import make_schedule

NUMBERS = [key for key in flatten(Config()) if re.search(r"\b(int|float)\b", str(type_of(key)))]
MANUAL = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text(encoding="utf-8")


def test_an_absurd_number_is_refused_before_the_data_is_looked_for(tmp_path):
    for key, number in itertools.product(NUMBERS, (10**12, -(10**12), 10**400, 1e300)):
        with pytest.raises(CapsjaxError, match=f"^{key} .*must"):
            capsjax.train({"data.source": "./nowhere", key: number}, tmp_path / "run")


def test_each_limit_is_stated_and_exact():
    assert len(LIMITS) == 24
    for key, most in LIMITS.items():
        assert re.search(rf"`{key}`.*\| {most:,} \|", MANUAL), key
        validate({key: most})
        with pytest.raises(CapsjaxError, match=f"at most {most:,}"):
            validate({key: most + 1})


@pytest.mark.parametrize(
    "command",
    [
        "train --config.data.image_size=32x100000",
        "train --config.model.iterations=1001",
        "train --config.model.routing_options.gain=1e30",
        "train --config.model.routing_options.gain=0",
        "inspect --config.model.depth=10000",
        "compare --vary model.depth=1,10000",
    ],
)
def test_every_command_holds_the_limits(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="at most"):
        main([*command.split(), "--config=quickstart", "--config.data.source=./nowhere"])


def test_the_options_of_a_users_routing_are_its_own_affair():
    validate({"model": {"routing": "mine:Layer", "routing_options": {"shift": -(10**9)}}})


def test_more_steps_than_can_be_counted():
    with pytest.raises(CapsjaxError, match="makes 6,000,000,000 steps"):
        make_schedule(validate({"train.epochs": 10**9}).train, 6)
    late = validate({"train.schedule": "steps", "train.decay_epochs": (1, 10**9)}).train
    assert make_schedule(late, 6)(7) == pytest.approx(0.1 * make_schedule(late, 6)(0))


def test_a_stored_run_keeps_a_value_beyond_the_limit(run, tmp_path):
    record = shutil.copytree(run, tmp_path / "run") / "config.json"
    content = json.loads(record.read_text())
    content["config"]["train"]["log_every"] = 10**12
    record.write_text(json.dumps(content))
    main(["train", f"--workdir={record.parent}", "--config.train.epochs=5"])
    assert capsjax.load(record.parent).config.train.log_every == 10**12
    assert json.loads((record.parent / "summary.json").read_text())["steps"] == 45
