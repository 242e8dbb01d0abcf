"""Hollósi et al.'s network and recipe on smallNORB, with Heinsen's routing."""

from ml_collections import ConfigDict

from capsjax.config import hollosi_config


def get_config() -> ConfigDict:
    return hollosi_config("smallnorb", "heinsen")
