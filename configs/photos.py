"""A few hundred pictures of your own: capsules on a frozen DINOv2, or a small network from scratch.

It needs only --config.data.source=PATH, and the `pretrained` extra.
"""

from ml_collections import ConfigDict

from capsjax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.image_size = 168
    config.data.resize = "crop"  # for objects that may lie at an edge, set "pad"
    config.data.interpolation = "lanczos"  # the backbone does worse on blurred pictures
    config.data.augment.shift = 0.0
    config.data.augment.flip = True  # only if validation data shows that it helps
    config.model.pretrained = "facebook/dinov2-small"
    config.model.freeze_backbone = True
    config.model.routing_options.gain = 0.1  # slows the class layer, which overfits first
    config.train.views = 1
    config.train.choose = True
    config.train.optimizer = "adamw"
    config.train.learning_rate = 1e-3
    config.train.epochs = 6
    config.train.min_epoch_steps = 50
    config.train.batch_size = 32
    config.train.best_by = "loss"  # accuracy on a few dozen pictures is mostly luck
    return config
