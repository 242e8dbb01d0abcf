"""Capsules on a shallow, wide backbone, tuned for CIFAR-10 in few epochs on a CPU."""

from ml_collections import ConfigDict

from capsjax.config import benchmark_config


def get_config() -> ConfigDict:
    config = benchmark_config("cifar10")
    config.data.validation_fraction = 0.0
    config.data.normalize = "per_channel"
    config.data.augment.update(flip=True, pad=2)
    config.model.backbone = "airbench"
    config.model.test_flip = True
    config.train.learning_rate = 0.012
    config.train.weight_decay = 0.2
    config.train.batch_size, config.train.accumulate = 256, 2  # Muon's update is dear on a CPU
    config.train.epochs = 11
    return config
