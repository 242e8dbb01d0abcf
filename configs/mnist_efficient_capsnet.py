"""Efficient-CapsNet (Mazzia, Salvetti and Chiaberge 2021), with its decoder. The recipe is ours."""

from ml_collections import ConfigDict

from capsjax.config import benchmark_config


def get_config() -> ConfigDict:
    config = benchmark_config("mnist")
    config.data.validation_fraction = 0.03
    config.data.normalize = "unit"
    config.data.augment.update(rotation=10.0, zoom=0.1, shift=0.07)
    config.model.architecture = "efficient_capsnet"
    config.model.routing = "attention"
    config.model.capsules = 16
    config.model.decoder = True
    config.train.learning_rate = 0.006
    config.train.batch_size = 128
    config.train.epochs = 3
    return config
