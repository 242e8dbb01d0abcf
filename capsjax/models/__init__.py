"""Whole networks, built from a config, an image shape and a class count."""

from capsjax.models.blueprint import Blueprint
from capsjax.models.heads import Output
from capsjax.models.network import Network

__all__ = ["Blueprint", "Network", "Output"]
