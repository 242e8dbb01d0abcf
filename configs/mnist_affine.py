"""The affNIST protocol: shifted digits, until the validation accuracy that all settings share."""

from ml_collections import ConfigDict

from capsjax.config import benchmark_config


def get_config() -> ConfigDict:
    config = benchmark_config("shifted_mnist")
    config.data.normalize = "per_channel"
    config.model.width = 8
    config.train.learning_rate = 0.006
    config.train.schedule = "exponential"
    config.train.decay_rate = 0.4
    config.train.epochs = 3
    config.train.log_every = 100
    config.train.target_accuracy = 0.97
    return config
