"""Data and a network small enough to train in a test."""

import numpy as np
from PIL import Image

from capsjax.config.overrides import override

CLASSES = ("across", "down", "square")

# It sets all that `quickstart` does, so on a command line over that config it is `tiny_config`.
TINY = {
    "data.validation_fraction": 0.25,
    "data.augment.pad": 1,
    "data.augment.shift": 0.0,
    "model.convolution": "lax",  # which traces and compiles soonest
    "model.width": 2,
    "model.capsules": 2,
    "model.primary_dim": 4,
    "model.capsule_dim": 4,
    "model.scale_votes": False,
    "train.epochs": 4,
    "train.min_epoch_steps": None,
    "train.batch_size": 8,
    "train.optimizer": "adamw",
    "train.learning_rate": 0.01,
    "train.weight_decay": 0.05,
    "train.schedule": "exponential",
    "train.decay_rate": 0.9,
    "train.log_every": 2,
    "train.checkpoint_every": 5,
}
STEPS_PER_EPOCH = 9  # 96 training images, less a quarter, in batches of 8


def tiny_config(source="", changes=None):
    return override({}, {**TINY, "data.source": str(source), **(changes or {})})


def shapes(per_class, seed=0, side=12):
    """Noisy colour images of a bar across, a bar down or a square, and their labels."""
    random = np.random.default_rng(seed)
    labels = np.repeat(np.arange(3), per_class)
    images = random.integers(0, 90, (len(labels), side, side, 3), np.uint8)
    for image, label in zip(images, labels, strict=True):
        at = random.integers(2, side - 6)
        rows, columns = [(2, side), (side, 2), (4, 4)][label]
        top, left = (0 if size == side else at for size in (rows, columns))
        image[top : top + rows, left : left + columns] += 160
    return images, labels


def write_pictures(folder, classes=CLASSES):
    # 21 test images leave the last batch partly empty.
    for seed, (split, per_class) in enumerate([("train", 32), ("test", 7)]):
        for index, (image, label) in enumerate(zip(*shapes(per_class, seed), strict=True)):
            path = folder / split / classes[label] / f"{index:03d}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path)
    return folder
