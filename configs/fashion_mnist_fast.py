"""A small capsule network with modified routing, tuned for Fashion-MNIST in minutes on a CPU."""

from ml_collections import ConfigDict

from capsjax.config import benchmark_config


def get_config() -> ConfigDict:
    config = benchmark_config("fashion_mnist")
    config.data.validation_fraction = 0.0
    config.data.normalize = "per_channel"
    config.data.augment.update(flip=True, pad=2)
    config.model.width = 24
    config.model.routing_options.gain = 4.0
    config.train.learning_rate = 0.012
    config.train.weight_decay = 0.1
    config.train.batch_size = 128
    config.train.epochs = 12
    return config
