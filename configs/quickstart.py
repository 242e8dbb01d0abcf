"""A small capsule network, for any image size, on the Fashion-MNIST sample in the package."""

from ml_collections import ConfigDict

from capsjax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.source = "fashion_mnist_sample"
    config.train.learning_rate = 0.012
    config.train.weight_decay = 0.1
    config.train.epochs = 8
    config.train.min_epoch_steps = 64
    return config
