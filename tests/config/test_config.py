import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pytest

from capsjax import CapsjaxError
from capsjax.config import Config, default_config, load_config, validate
from capsjax.config.overrides import override
from capsjax.config.validation import flatten


def test_the_default_config_is_the_schema_and_is_locked():
    config = default_config()
    assert validate(config) == Config()
    with pytest.raises(AttributeError, match="epochs"):
        config.train.epoch = 3
    config.model.routing_options.squash = "squash"
    assert validate(config).model.routing_options == {"squash": "squash"}


def test_a_config_survives_json():
    config = override(load_config("smallnorb_protocaps"), {"data.image_size": "40x56"})
    assert validate(json.loads(json.dumps(dataclasses.asdict(config)))) == config


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("train.epochs", "5", 5),
        ("train.max_steps", "1e3", 1000),
        ("train.weight_decay", "1e-4", 1e-4),
        ("train.weight_decay", "0", 0.0),
        ("train.learning_rate", ".001", 0.001),
        ("model.decoder", "True", True),
        ("model.decoder", "false", False),
        ("model.iterations", "None", None),
        ("data.image_size", "40x56", (40, 56)),
        ("data.image_size", "(40, 56)", (40, 56)),
        ("data.image_size", "64", 64),
        ("train.decay_epochs", "150,250", (150, 250)),
        ("train.decay_epochs", "150", (150,)),
        ("data.source", "2024", "2024"),
        ("data.raw_dir", "none", "none"),
        ("model.routing_options", '{"residual": false}', {"residual": False}),
    ],
)
def test_text_is_read_by_the_keys_type(key, text, expected):
    found = flatten(override(default_config(), {key: text}))[key]
    assert (found, type(found)) == (expected, type(expected))


def test_routing_options_are_added_one_by_one():
    changes = {"model.routing_options.gain": "8", "model.routing_options.squash": "exp_squash"}
    assert override({}, changes).model.routing_options == {"gain": 8, "squash": "exp_squash"}


def test_numpy_numbers_and_paths_become_plain_values():
    config = validate({"seed": np.int64(3), "data": {"source": Path("a/b")}})
    assert (type(config.seed), config.data.source) == (int, "a/b")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.epoch": "5"}, "Did you mean 'train.epochs'"),
        ({"epochs": "5"}, "Did you mean 'train.epochs'"),
        ({"data.batch_size": "5"}, "Did you mean 'train.batch_size'"),
        ({"train": "5"}, "train is a section"),
        ({"train.epochs": "five"}, "train.epochs must be a whole number (at least 1), not 'five'"),
        ({"train.epochs": "2.5"}, "a whole number"),
        ({"train.epochs": "0"}, "at least 1"),
        ({"train.epochs": "true"}, "a whole number"),
        ({"train.learning_rate": "NaN"}, "above 0"),
        ({"data.validation_fraction": "10"}, "below 1"),
        ({"data.image_size": "1,2,3"}, "a pair"),
        ({"model.decoder": "yes"}, "true or false"),
        ({"train.dtype": "bf16"}, "Choose from: float32, bfloat16"),
        ({"train.loss": "margn"}, "Did you mean 'margin'"),
        ({"model.routing_options": {"squash": print}}, "a dict of numbers, text and booleans"),
        ({"train.schedule": "steps"}, "needs train.decay_epochs"),
        ({"train.accumulate": "5"}, "must divide"),
        ({"model.freeze_backbone": "true"}, "random weights"),
    ],
)
def test_a_bad_key_or_value_is_named(changes, message):
    with pytest.raises(CapsjaxError, match=re.escape(message)):
        override(default_config(), changes)


@pytest.mark.parametrize("name", ["quikstart", "configs/quikstart.py", "nowhere/quickstart.py"])
def test_a_missing_config_names_the_nearest(name, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    with pytest.raises(CapsjaxError, match=r"Did you mean '(configs/)?quickstart"):
        load_config(name)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("x = 1", "must define get_config"),
        ("def get_config():\n    pass", "returns the config"),
        ("def get_config(:", "SyntaxError"),
        (
            "import capsjax\ndef get_config():\n    capsjax.default_config().train.epoch = 1",
            r"line 3: .*epochs",
        ),
    ],
)
def test_a_broken_config_file_gets_one_line(tmp_path, code, message):
    (tmp_path / "mine.py").write_text(code)
    with pytest.raises(CapsjaxError, match=message) as raised:
        load_config(tmp_path / "mine.py")
    assert "\n" not in str(raised.value)


def test_no_value_unsets_a_key_of_text():
    keys = ("train.init_from", "model.pretrained", "data.pattern", "data.group_column")
    config = override({"train": {"init_from": "run"}}, dict.fromkeys(keys, "None"))
    assert (config.train.init_from, config.model.pretrained, config.data.pattern) == ("", "", "")
    assert config.data.group_column == ""  # which infers the groups, where "none" ignores them
