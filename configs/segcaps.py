"""LaLonde and Bagci's SegCaps, with our loss and optimiser. Set data.source as for `segment`."""

from ml_collections import ConfigDict

from capsjax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.augment.rotation = 15.0
    config.data.augment.zoom = 0.2
    config.model.architecture = "segcaps"
    config.model.routing = "dynamic"
    config.train.task = "segmentation"
    config.train.batch_size = 1
    config.train.epochs = 10
    config.train.min_epoch_steps = 200
    return config
