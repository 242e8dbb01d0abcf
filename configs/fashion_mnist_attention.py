"""ProtoCaps' backbone and recipe on Fashion-MNIST, with self-attention routing."""

from ml_collections import ConfigDict

from capsjax.config import protocaps_config


def get_config() -> ConfigDict:
    return protocaps_config("fashion_mnist", "attention")
