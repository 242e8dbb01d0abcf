"""Two overlapping digits (Sabour et al. 2017, section 6), with modified routing and a decoder."""

from ml_collections import ConfigDict

from capsjax.config import benchmark_config


def get_config() -> ConfigDict:
    config = benchmark_config("multi_mnist")
    config.data.normalize = "per_channel"
    config.data.augment.pad = 1
    config.model.capsules = 16
    config.model.primary_dim = 8
    config.model.routing_options.gain = 2.0
    config.model.decoder = True
    config.train.learning_rate = 0.01
    config.train.weight_decay = 0.05
    config.train.batch_size = 128
    config.train.epochs = 5
    return config
