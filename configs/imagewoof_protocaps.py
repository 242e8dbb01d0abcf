"""ProtoCaps on Imagewoof."""

from ml_collections import ConfigDict

from capsjax.config import protocaps_config


def get_config() -> ConfigDict:
    return protocaps_config("imagewoof")
