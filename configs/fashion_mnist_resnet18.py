"""The ProtoCaps paper's ResNet-18 baseline on Fashion-MNIST."""

from ml_collections import ConfigDict

from capsjax.config import protocaps_config


def get_config() -> ConfigDict:
    config = protocaps_config("fashion_mnist", "pooling")
    config.model.backbone = "resnet18"
    return config
