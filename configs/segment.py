"""Masks for your own images or volumes. Set data.source to a folder with images/ and masks/."""

from ml_collections import ConfigDict

from capsjax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.augment.rotation = 15.0
    config.data.augment.zoom = 0.2
    config.data.augment.brightness = 0.2
    config.data.augment.contrast = 0.2
    config.model.architecture = "capsule_unet"
    config.model.capsules = 4
    config.train.task = "segmentation"
    config.train.batch_size = 4
    config.train.epochs = 10
    config.train.min_epoch_steps = 200
    return config
