"""Paper B's ProtoCaps on Fashion-MNIST."""

from ml_collections import ConfigDict

from capsjax.config import paper_b_config


def get_config() -> ConfigDict:
    return paper_b_config("fashion_mnist")
