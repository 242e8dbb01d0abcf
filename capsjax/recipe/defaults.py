"""What a config leaves open, as a run records it: a default that changes later spares the run."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from capsjax.config import Config
from capsjax.config.schema import DECAY_RATES
from capsjax.config.validation import flatten, parse
from capsjax.layers.description import Method, layer_options
from capsjax.layers.methods import METHODS, find_method
from capsjax.models.architectures import find_architecture
from capsjax.models.backbones import BACKBONES
from capsjax.models.backbones.base import Backbone
from capsjax.models.heads import PoolingHead, primary_dim
from capsjax.models.network import POOLING

_KEYS = ("model.width", "model.primary_dim", "model.window", "train.loss", "train.decay_rate")


def defaults_of(config: Config, *, has_own_network: bool = False) -> dict[str, Any]:
    """The value of each key that may be unset, and every option of each kind of routing layer."""
    model, train, backbone = config.model, config.train, BACKBONES.get(config.model.backbone)
    architecture = find_architecture(model) if model.architecture else None
    sized = architecture or backbone
    resolved: dict[str, Any] = {
        "model.width": model.width or (sized and sized.default_width),
        "train.decay_rate": train.decay_rate or DECAY_RATES.get(train.schedule),
    }
    if has_own_network or model.routing == POOLING:
        return resolved | {"train.loss": train.loss or PoolingHead.loss}
    method, given = find_method(model.routing), model.layer_options
    layers = {
        "hidden_layer": layer_options(method, given, method.hidden_options),
        "class_layer": layer_options(method, given, method.class_options, method.class_fixed),
    }
    for options in layers.values() if model.routing in METHODS else ():
        del options["path"]  # which changes no result, and may change on a resume
    sizes = {
        "model.primary_dim": primary_dim(model, method, backbone or Backbone),
        "model.window": model.window or method.window,
    }
    return (
        resolved
        | {"train.loss": train.loss or method.loss}
        | ({} if architecture else sizes)
        | layers
    )


def resolved_config(config: Config, resolved: Mapping[str, Any]) -> Config:
    values = flatten(config)
    return parse(values | {key: resolved.get(key) for key in _KEYS if values[key] is None})


def resolved_method(method: Method, resolved: Mapping[str, Any]) -> Method:
    return dataclasses.replace(
        method,
        hidden_options={**method.hidden_options, **resolved.get("hidden_layer", {})},
        class_options={**method.class_options, **resolved.get("class_layer", {})},
    )
