"""Inverted dot-product attention routing (Tsai et al. 2020) on CIFAR-10. The recipe is ours."""

from ml_collections import ConfigDict

from capsjax.config import benchmark_config


def get_config() -> ConfigDict:
    config = benchmark_config("cifar10")
    config.data.validation_fraction = 0.02
    config.data.normalize = "per_channel"
    config.data.augment.update(pad=4, flip=True)
    config.model.architecture = "inverted_attention"
    config.model.routing = "inverted_attention"
    config.model.capsules = 32
    config.train.learning_rate = 0.003
    config.train.batch_size = 128
    config.train.epochs = 100
    return config
