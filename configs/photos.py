"""A few hundred photographs: capsules on a frozen ImageNet ResNet-18.

It needs only --config.data.source=PATH, and the `pretrained` extra.
"""

from ml_collections import ConfigDict

from capsjax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.image_size = 160
    config.data.interpolation = "lanczos"  # the backbone does worse on blurred pictures
    config.data.augment.crop_scale = 0.8
    config.data.augment.flip = True  # turn it off for text, digits or signs
    config.model.backbone = "resnet18"
    config.model.pretrained = "timm/resnet18.a1_in1k"
    config.model.freeze_backbone = True
    config.model.capsules = 4
    config.model.routing_options.gain = 0.1  # slows the class layer, which overfits first
    config.train.learning_rate = 4e-3
    config.train.epochs = 12
    config.train.batch_size = 32
    config.train.best_by = "loss"  # accuracy on a few dozen pictures is mostly luck
    return config
