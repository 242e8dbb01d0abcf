"""A setting that would do nothing is refused, unless a change to a recipe has superseded it."""

import copy
import json

import optax
import pytest

import capsjax
from capsjax import CapsjaxError
from capsjax.cli import main
from capsjax.config import validate
from capsjax.config.loading import shipped_configs
from capsjax.recipe.defaults import defaults_for_task
from capsjax.recipe.relevance import check_used
from tests.tiny import shapes, tiny_config
from tests.training.own_parts import Network

ACCEPTED = r"nowhere does not exist"  # the data is looked for after every check of the config
FROZEN = "model.freeze_backbone=true train.init_from=a"


def command(config, settings, folder):
    flags = [f"--config.{each}" for each in f"{settings} data.source=./nowhere".split()]
    main(["train", f"--config={config}", *flags, f"--workdir={folder}"])


@pytest.mark.parametrize(
    "settings",
    [
        "train.choose=true",
        "train.views=2",
        "model.depth=2 model.routing=pooling",
        "model.capsules=4 model.routing=pooling",
        "model.iterations=2 model.routing=pooling",
        "model.routing_options.gain=2 model.routing=em",
        "model.routing_options.squash=exp_squash model.routing=heinsen",
        "model.routing_options.residual=true model.routing=prototype",
        "model.routing_options.init_length=1 model.routing_options.init_scale=1",
        "model.capsule_dim=4 model.routing=self",
        "model.scale_votes=true model.routing=em",
        "model.window=3",
        "model.width=4 model.backbone=mine:Backbone",
        "model.pretrained=a model.architecture=efficient_capsnet",
        "train.decay_rate=0.5",
        "train.decay_epochs=3 train.schedule=exponential",
        "model.pretrained=b train.init_from=a",
        f"data.augment.rotation=5 train.views=1 {FROZEN}",
    ],
)
def test_an_idle_setting_is_named(settings, tmp_path):
    with pytest.raises(
        SystemExit, match=f"^Error: {settings.partition('=')[0]}=.* would do nothing"
    ):
        command("quickstart", settings, tmp_path)


@pytest.mark.parametrize(
    ("setting", "message"),
    [("path=tiles", "Unknown path 'tiles'"), ("iterations=2", "Set model.iterations")],
)
def test_an_option_that_would_be_passed_over_is_refused(setting, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        command("quickstart", f"model.routing_options.{setting}", tmp_path)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("mnist_protocaps", "model.routing", "pooling"),
        ("mnist_protocaps", "train.schedule", "one_cycle"),
        ("mnist_sabour", "model.routing", "pooling"),
        ("gtsrb_best", "model.routing", "dynamic"),
    ],
)
def test_a_recipes_own_setting_may_be_superseded(name, key, value, tmp_path):
    with pytest.raises(SystemExit, match=ACCEPTED):
        command(name, f"{key}={value}", tmp_path)
    config = copy.deepcopy(capsjax.load_config(name))
    config.update_from_flattened_dict({key: value, "data.source": "./nowhere"})
    with pytest.raises(CapsjaxError, match=ACCEPTED):
        capsjax.train(config, tmp_path)


def test_an_argument_supersedes_the_recipes_settings_but_not_later_ones(tmp_path):
    config = capsjax.load_config("gtsrb_fast")
    config.data.source = "./nowhere"
    with pytest.raises(CapsjaxError, match=ACCEPTED):
        capsjax.train(config, tmp_path, network=Network, optimizer=optax.sgd(0.1))
    config.model.pretrained = "a"
    with pytest.raises(CapsjaxError, match="pretrained=a would do nothing with your own network"):
        capsjax.train(config, tmp_path, network=Network)


def test_an_option_that_the_class_layer_fixes_still_reaches_hidden_layers(tmp_path):
    settings = "model.routing=heinsen model.routing_options.squash=exp_squash model.depth=2"
    with pytest.raises(SystemExit, match=ACCEPTED):
        command("quickstart", settings, tmp_path)


def test_the_compute_type_does_not_reach_a_users_network(tmp_path):
    config = capsjax.default_config()
    config.data.source, config.train.dtype = "./nowhere", "bfloat16"
    with pytest.raises(CapsjaxError, match="dtype=bfloat16 would do nothing with your own network"):
        capsjax.train(config, tmp_path, network=Network)
    config.model.spatial_transformer = True
    with pytest.raises(CapsjaxError, match=ACCEPTED):
        capsjax.train(config, tmp_path, network=Network)


def test_a_config_files_own_idle_setting_is_refused(tmp_path):
    lines = ["c = capsjax.default_config()", "c.model.routing, c.model.depth = 'pooling', 3"]
    path = tmp_path / "mine.py"
    path.write_text("\n ".join(["import capsjax\ndef get_config():", *lines, "return c"]))
    with pytest.raises(CapsjaxError, match="depth=3 would do nothing"):
        capsjax.train(capsjax.load_config(path), tmp_path / "run")


def test_every_shipped_config_uses_what_it_sets():
    for name in shipped_configs():
        check_used(validate(capsjax.load_config(name)))


@pytest.mark.slow
def test_a_record_names_nothing_that_an_argument_replaced(tmp_path):
    config = tiny_config("gtsrb", {"model.backbone": "resnet18", "train.max_steps": 1})
    capsjax.train(config, tmp_path, data=shapes(4), network=Network, optimizer=optax.sgd(0.1))
    stored = json.loads((tmp_path / "config.json").read_text())["config"]
    wrappers = {"spatial_transformer": config.model.spatial_transformer, "test_flip": False}
    assert (stored["model"], stored["data"]["source"]) == (wrappers, "")
    assert not {"optimizer", "learning_rate", "schedule"} & stored["train"].keys()


def test_a_target_accuracy_is_not_compared_with_another_goal():
    class Graded(capsjax.tasks.Task):
        goals = {"distance": -1}  # noqa: RUF012

    config = tiny_config("", {"train.target_accuracy": 0.9})
    assert defaults_for_task(config, capsjax.tasks.MultiLabel())["train.best_by"] == "accuracy"
    with pytest.raises(CapsjaxError, match="first goal is accuracy, not distance"):
        defaults_for_task(config, Graded())
