"""A few hundred images of your own: capsules on a frozen DINOv2, or a small network from scratch.

It needs only --config.data.source=PATH, and the `pretrained` extra.
"""

from ml_collections import ConfigDict

from capsjax.config import default_config

# A frozen backbone serves photographs. Small, aligned images such as signs are unlike those that it
# has learned, and a small network from scratch may do far better on them.
UNMIRRORED = {"data.augment.flip": False, "model.test_flip": False}
SMALL_NETWORK = {
    "data.image_size": 40,
    "data.crop_size": 32,
    "data.normalize": "local",
    "data.augment.crop_scale": 1.0,
    "data.augment.pad": 0,
    "data.augment.rotation": 12.0,
    "data.augment.zoom": 0.15,
    "data.augment.shift": 0.1,
    "data.augment.shear": 0.1,
    "data.augment.brightness": 0.0,
    "data.augment.contrast": 0.0,
    "data.augment.saturation": 0.3,
    "data.augment.gamma": 0.3,
    "data.augment.erase": 0.35,
    "model.backbone": "convnet",
    "model.width": 24,
    "model.pretrained": "",
    "model.freeze_backbone": False,
    "model.capsules": 8,
    "model.routing_options.gain": None,
    "train.init_from": "",
    "train.views": None,
    "train.optimizer": "muon",
    "train.learning_rate": 0.012,
    "train.weight_decay": 0.1,
    "train.batch_size": 48,
    "train.accumulate": 1,
    "train.min_epoch_steps": 170,
}


def get_config() -> ConfigDict:
    config = default_config()
    config.data.image_size = 168
    config.data.resize = "crop"  # for objects that may lie at an edge, set "pad"
    config.data.interpolation = "lanczos"  # the backbone does worse on blurred images
    config.data.augment.shift = 0.0
    config.data.augment.flip = True  # only if validation data shows that it helps
    config.model.pretrained = "facebook/dinov2-small"
    config.model.freeze_backbone = True
    config.model.routing_options.gain = 0.1  # slows the class layer, which overfits first
    config.train.views = 1
    config.train.choose = True
    config.train.recipes = (
        {"name": "frozen", **UNMIRRORED},
        # Above that accuracy, the small network has no hope against the backbone.
        {"name": "from_scratch", "if_below": 0.9, **UNMIRRORED, **SMALL_NETWORK},
        {"name": "mirrored", "if_below": 1.0, "by": "loss"},
    )
    config.train.optimizer = "adamw"
    config.train.learning_rate = 1e-3
    config.train.epochs = 6
    config.train.min_epoch_steps = 50
    config.train.batch_size = 32
    config.train.best_by = "loss"  # accuracy on a few dozen images is mostly luck
    return config
