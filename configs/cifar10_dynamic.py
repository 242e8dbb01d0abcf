"""Hollósi et al.'s network and recipe on CIFAR-10, with dynamic routing."""

from ml_collections import ConfigDict

from capsjax.config import hollosi_config


def get_config() -> ConfigDict:
    return hollosi_config("cifar10", "dynamic")
