"""Paper A's network and recipe on smallNORB, with dynamic routing."""

from ml_collections import ConfigDict

from capsjax.config import paper_a_config


def get_config() -> ConfigDict:
    return paper_a_config("smallnorb", "dynamic")
