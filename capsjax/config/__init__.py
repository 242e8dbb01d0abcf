"""Configs: locked ConfigDicts for people to edit, frozen dataclasses for the library."""

from capsjax.config.bases import benchmark_config, default_config, hollosi_config, protocaps_config
from capsjax.config.loading import load_config
from capsjax.config.schema import Config
from capsjax.config.validation import validate

__all__ = [
    "Config",
    "benchmark_config",
    "default_config",
    "hollosi_config",
    "load_config",
    "protocaps_config",
    "validate",
]
