"""Configs: locked ConfigDicts for people to edit, frozen dataclasses for the library."""

from capsjax.config.bases import default_config, hollosi_config, protocaps_config
from capsjax.config.loading import load_config
from capsjax.config.schema import Config
from capsjax.config.validation import validate

__all__ = [
    "Config",
    "default_config",
    "hollosi_config",
    "load_config",
    "paper_a_config",
    "paper_b_config",
    "protocaps_config",
    "validate",
]

paper_a_config, paper_b_config = hollosi_config, protocaps_config  # released names
