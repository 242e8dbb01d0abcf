"""The ProtoCaps paper's ViT-S baseline on Fashion-MNIST."""

from ml_collections import ConfigDict

from capsjax.config import protocaps_config


def get_config() -> ConfigDict:
    config = protocaps_config("fashion_mnist", "pooling")
    config.model.backbone = "vit_s"
    return config
