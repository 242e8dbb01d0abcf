"""The base configs that config files start from."""

import dataclasses
from typing import Any

from capsjax.config.history import TrackedDict, as_recipe
from capsjax.config.schema import Config


def default_config() -> Any:
    """A locked ConfigDict of every key: a small network, with checkpoints chosen on validation."""
    config: Any = TrackedDict(dataclasses.asdict(Config())).lock()
    config.model.routing_options.unlock()  # its keys depend on the routing
    return config


def benchmark_config(source: str) -> Any:
    """The base config for a benchmark recipe, without the defaults meant for unknown data."""
    config = default_config()
    config.data.source = source
    config.data.balanced = False
    config.data.augment.shift = 0.0
    config.model.scale_votes = False
    config.train.min_epoch_steps = None
    config.train.best_by = "accuracy"
    return config


def hollosi_config(source: str, routing: str) -> Any:
    """The network and recipe of Hollósi, Ballagi and Pozna (2023), on the dataset `source`.

    The paper gives neither its pixel scaling nor its weight initialisation. We chose both on
    held-out GTSRB images.
    """
    config = _paper_config(source, routing)
    config.model.backbone = "capsnet"
    config.train.epochs = 35
    config.train.batch_size = 128
    config.train.learning_rate = 5e-4
    config.train.weight_decay = 0.0
    config.train.schedule = "exponential"
    config.train.decay_rate = 0.97
    return as_recipe(config)


def protocaps_config(source: str, routing: str = "prototype") -> Any:
    """The network and recipe of Everett, Zhong and Leontidis (2023), on the dataset `source`.

    The paper gives no learning rate, weight decay or learning-rate decay factor, so we chose them.
    It names Adam, although SR-CapsNet's recipe, which it says it follows, uses SGD.
    """
    config = _paper_config(source, routing)
    config.model.backbone = "convnet"
    config.data.normalize = "per_channel"
    config.data.augment.crop_scale = 0.8
    config.model.depth = 3 if routing == "prototype" else 1
    config.train.epochs = 350
    config.train.learning_rate = 1e-3
    config.train.weight_decay = 1e-4
    config.train.schedule = "steps"
    config.train.decay_rate = 0.1
    config.train.decay_epochs = (150, 250)
    return as_recipe(config)


def _paper_config(source: str, routing: str) -> Any:
    """Both papers train on the whole training split with Adam, and plot the test curve."""
    config = benchmark_config(source)
    config.data.validation_fraction = 0.0
    config.model.routing = routing
    config.model.capsules = 32
    if routing == "em":  # as in Hinton, Sabour and Frosst (2018)
        config.model.routing_options.update(init_activation=0.5, lambda_final=0.01)
        config.train.loss = "spread"
    config.train.optimizer = "adam"
    config.train.log_test = True
    return config
