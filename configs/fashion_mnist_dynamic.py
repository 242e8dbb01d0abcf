"""Hollósi et al.'s network and recipe on Fashion-MNIST, with dynamic routing."""

from ml_collections import ConfigDict

from capsjax.config import hollosi_config


def get_config() -> ConfigDict:
    return hollosi_config("fashion_mnist", "dynamic")
