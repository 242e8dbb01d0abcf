"""What format 1 left unsaid, or said in another way."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import capsjax
from capsjax.config import Config, load_config, validate
from capsjax.config.overrides import override
from capsjax.config.schema import DataConfig
from capsjax.config.validation import flatten
from capsjax.data import load_dataset
from capsjax.errors import CapsjaxError
from capsjax.layers import EMRouting
from capsjax.runs.identity import changed_settings
from capsjax.runs.migrations import FORMAT_1_DEFAULTS
from capsjax.runs.record import Record
from tests.own_routings import FixedRouting
from tests.training.runs import contents

STORED = Path(__file__).parent / "stored"


class OwnEM(EMRouting):
    pass


class OwnLength(FixedRouting):
    def __init__(self, *sizes, rngs, init_length=0.3):
        super().__init__(*sizes, rngs=rngs)
        self.init_length = init_length


def format_1(folder, **sections):
    content = json.loads((STORED / "version1/config.json").read_text())
    for name, values in sections.items():
        content["config"][name] |= values
    (folder / "config.json").write_text(json.dumps(content))
    return Record.read(folder)


def test_a_new_key_needs_a_migration():
    assert FORMAT_1_DEFAULTS.keys() == flatten(Config()).keys()


def test_opening_a_run_does_not_change_it(tmp_path):
    run = shutil.copytree(STORED / "version1", tmp_path / "run")
    before = contents(run)
    capsjax.load(run).predict(np.load(STORED / "version1.npz")["images"])
    assert contents(run) == before


@pytest.mark.parametrize(
    ("model", "iterations", "options"),
    [
        ({"routing_options": {"iterations": 2}, "iterations": None}, 2, {}),
        ({"routing_options": {"iterations": 2}, "iterations": 5}, 5, {}),
        ({"routing_options": {"path": "tiles"}, "routing": "em"}, None, {"path": "auto"}),
        ({"routing_options": {"path": "tiles"}, "routing": "dynamic"}, None, {"path": "auto"}),
    ],
)
def test_options_that_are_gone_keep_their_meaning(model, iterations, options, tmp_path):
    migrated = format_1(tmp_path, model=model).config.model
    assert (migrated.iterations, migrated.routing_options) == (iterations, options)


def test_a_convolution_that_is_gone_becomes_the_default(tmp_path):
    assert format_1(tmp_path, model={"convolution": "banded"}).config.model.convolution == "auto"


@pytest.mark.parametrize("routing", ["em", f"{__name__}:OwnEM"])
def test_em_keeps_its_former_defaults(routing, tmp_path):
    model = {"routing": routing, "routing_options": {}, "primary_dim": 4, "capsule_dim": 4}
    record = format_1(tmp_path, model=model)
    head = record.blueprint().abstract.head
    assert head.classes.layer.lambda_final == 0.01
    assert (record.resolved_config.train.loss or head.method.loss) == "spread"


def test_a_users_hidden_layers_keep_their_own_init_length(tmp_path):
    model = {"routing": f"{__name__}:OwnLength", "routing_options": {}, "depth": 2}
    (hidden,) = format_1(tmp_path, model=model).blueprint().abstract.head.hidden
    assert hidden.routing.layer.init_length == 0.3


def test_a_users_votes_stay_unscaled(tmp_path):
    model = {"routing": "tests.own_routings:FixedRouting", "routing_options": {}}
    record = format_1(tmp_path, model=model | {"scale_votes": True})
    assert record.blueprint().abstract.head.classes.gain == 1


def test_former_defaults_stay_stated_and_stand_for_open_ones(tmp_path):
    record = format_1(tmp_path)
    assert (record.config.data.balanced, record.config.train.best_by) == (False, "accuracy")
    left_open = override(record.config, {"data.balanced": None, "train.best_by": None})
    assert changed_settings(record, left_open) == {}


def test_the_papers_config_is_what_it_was_and_resumes_its_runs(tmp_path):
    record = format_1(tmp_path, **json.loads((STORED / "gtsrb_modified.json").read_text()))
    assert changed_settings(record, validate(load_config("gtsrb_modified"))) == {}
    assert "model.scale_votes" in changed_settings(record, Config())


def test_a_run_finds_its_splits_where_the_data_is_now_asked_about(run, pictures, tmp_path):
    source = shutil.copytree(pictures, tmp_path / "pictures")
    (source / "labels.xml").write_text("<labels/>")
    with pytest.raises(CapsjaxError, match=r"labels\.xml"):
        load_dataset(DataConfig(source=str(source)))
    model = capsjax.load(run)
    assert model.data.dataset(source).fingerprint == model.record.fingerprint
