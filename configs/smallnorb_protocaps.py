"""ProtoCaps on smallNORB."""

from ml_collections import ConfigDict

from capsjax.config import protocaps_config


def get_config() -> ConfigDict:
    config = protocaps_config("smallnorb")
    config.data.crop_size = 32
    config.data.augment.brightness = 32 / 255
    config.data.augment.contrast = 0.3
    config.train.epochs = 100
    return config
