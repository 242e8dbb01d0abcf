"""A small capsule network with modified routing, tuned for GTSRB in minutes on a CPU."""

from ml_collections import ConfigDict

from capsjax.config import benchmark_config


def get_config() -> ConfigDict:
    config = benchmark_config("gtsrb")
    config.data.validation_fraction = 0.0
    config.data.image_size, config.data.crop_size = 40, 32  # the sign, enlarged, without its margin
    config.data.normalize = "local_log"  # many signs stand dark against the sky
    config.data.augment.update(rotation=12.0, zoom=0.15, shift=0.1, shear=0.1)
    config.data.augment.update(brightness=0.3, contrast=0.3, saturation=0.5, gamma=0.5, erase=0.35)
    config.model.spatial_transformer = True
    config.model.backbone = "airbench"
    config.model.width = 24
    config.model.primary_dim = 8
    config.model.routing_options.gain = 2.0
    config.train.batch_size = 128
    config.train.learning_rate = 0.017
    config.train.weight_decay = 0.1
    config.train.epochs = 8
    return config
