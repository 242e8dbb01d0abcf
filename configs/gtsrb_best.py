"""`gtsrb_fast` on a stronger backbone and for longer, with sizes tried on validation data."""

from ml_collections import ConfigDict

from capsjax.config import load_config


def get_config() -> ConfigDict:
    config = load_config("gtsrb_fast")
    config.model.backbone = "airbench"
    config.model.width = 24
    config.model.primary_dim = 8
    config.model.routing_options.gain = 2.0
    config.train.epochs = 15
    return config
