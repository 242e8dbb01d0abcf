"""Whole networks, built from a config, an image shape and a class count."""

from capsjax.models.blueprint import Blueprint
from capsjax.models.capsule_layers import CapsuleLayer
from capsjax.models.heads import Output
from capsjax.models.network import Network
from capsjax.models.spec import Spec

__all__ = ["Blueprint", "CapsuleLayer", "Network", "Output", "Spec"]
