"""Paper B's ViT-S baseline on Fashion-MNIST."""

from ml_collections import ConfigDict

from capsjax.config import paper_b_config


def get_config() -> ConfigDict:
    config = paper_b_config("fashion_mnist", "pooling")
    config.model.backbone = "vit_s"
    return config
