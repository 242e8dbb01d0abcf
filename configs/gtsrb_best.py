"""`gtsrb_fast` with smaller batches and for longer."""

from ml_collections import ConfigDict

from capsjax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("gtsrb_fast")
    config.train.batch_size = 64
    config.train.learning_rate = 0.012
    config.train.epochs = 15
    return config
