"""Hollósi et al.'s network and recipe on SVHN, with modified routing."""

from ml_collections import ConfigDict

from capsjax.config import hollosi_config


def get_config() -> ConfigDict:
    return hollosi_config("svhn", "modified")
