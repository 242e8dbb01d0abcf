"""The CapsNet of Sabour, Frosst and Hinton (2017), with its decoder. The recipe is ours."""

from ml_collections import ConfigDict

from capsjax.config import benchmark_config


def get_config() -> ConfigDict:
    config = benchmark_config("mnist")
    config.data.validation_fraction = 0.03
    config.data.normalize = "unit"
    config.data.augment.pad = 2
    config.model.backbone = "capsnet"
    config.model.routing = "dynamic"
    config.model.capsules = 32
    config.model.decoder = True
    config.train.optimizer = "adamw"
    config.train.learning_rate = 0.002
    config.train.batch_size = 128
    config.train.epochs = 3
    return config
