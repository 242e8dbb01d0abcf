"""Brings a run of an earlier format up to the present one.

The tables are frozen: they say what those releases did, whatever the defaults are today.
"""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from capsjax.config.validation import flatten
from capsjax.layers.capsules import METHOD_FINDER
from capsjax.layers.description import Method
from capsjax.layers.methods import METHODS, find_method
from capsjax.models.spec import BuildNetwork, Spec

FORMAT_VERSION = 3

FORMAT_1_DEFAULTS: dict[str, Any] = flatten(
    {
        "seed": 0,
        "data": {
            **dict.fromkeys(("source", "raw_dir", "image_dir", "encoding", "label_separator"), ""),
            **dict.fromkeys(("path_column", "label_column", "group_column", "split_column"), ""),
            **{"pattern": "", "axes": "", "unknown_labels": None},
            **{"ignore_label": "", "mask_threshold": ""},
            **dict.fromkeys(("image_size", "crop_size", "values", "resize", "folds", "fold")),
            **{"interpolation": "bilinear", "normalize": "per_image"},
            **{"validation_fraction": 0.1, "balanced": False},
            "augment": {
                **dict.fromkeys(("rotation", "zoom", "shift", "shear", "erase"), 0.0),
                **dict.fromkeys(("brightness", "contrast", "saturation", "gamma"), 0.0),
                **{"crop_scale": 1.0, "pad": 0, "flip": False},
            },
        },
        "model": {
            **dict.fromkeys(("width", "iterations", "primary_dim", "window")),
            **dict.fromkeys(("freeze_backbone", "decoder", "scale_votes"), False),
            **dict.fromkeys(("spatial_transformer", "test_flip"), False),
            **{"backbone": "convnet", "pretrained": "", "architecture": "", "convolution": "auto"},
            **{"routing": "modified", "routing_options": {}},
            **{"capsules": 8, "capsule_dim": 16, "depth": 1},
        },
        "train": {
            **dict.fromkeys(("max_steps", "loss", "decay_rate", "checkpoint_every")),
            **dict.fromkeys(("target_accuracy", "min_epoch_steps", "views", "clip_norm", "ema")),
            **{"epochs": 20, "batch_size": 64, "accumulate": 1, "dtype": "float32"},
            **{"optimizer": "adamw", "learning_rate": 3e-3, "weight_decay": 0.05},
            **{"schedule": "one_cycle", "decay_epochs": (), "init_from": "", "choose": False},
            **{"best_by": "accuracy", "log_every": 20, "log_test": False, "recipes": ()},
            "task": None,
        },
    }
)

# By format, the keys that its configs may lack.
LACKING = {
    1: FORMAT_1_DEFAULTS,
    2: {"train.task": None, "data.ignore_label": "", "data.mask_threshold": ""},
}

# The first runs did not record their resolved defaults. These are the parts that existed then.
_WIDTHS = {
    **{"capsnet": 256, "convnet": 16, "resnet20": 16},
    **{"resnet18": 64, "mobilenetv3": 16, "vit_s": 384},
}
_SUMMED = {"init_scale": None, "init_length": 0.1}
_ITERATED = _SUMMED | {"iterations": 3}
_STACKED = {"init_length": 2.0}
_ROUTINGS: dict[str, tuple[str, dict[str, Any], dict[str, Any], dict[str, Any]]] = {
    # The loss, every layer's options, and those of a hidden layer and of the class layer.
    "dynamic": ("margin", _ITERATED | {"squash": "squash", "stop_gradient": False}, _STACKED, {}),
    "modified": (
        "margin",
        _ITERATED | {"squash": "exp_squash", "reading": "norm", "gain": 1.0},
        _STACKED | {"squash": "squash"},
        {},
    ),
    "uniform": ("margin", _SUMMED | {"squash": "squash", "gain": 1.0}, _STACKED, {}),
    "attention": ("margin", _SUMMED, _STACKED, {}),
    "prototype": (
        "cross_entropy",
        {"activation": "mean", "residual": True},
        {},
        {"activation": "softmax"},
    ),
    "heinsen": (
        "margin",
        {"iterations": 2, "normalize": True, "squash": None, "any_length": False},
        {},
        {},
    ),
    "self": ("cross_entropy", {}, {}, {}),
    "em": (
        "spread",
        {"iterations": 3, "lambda_final": 0.01, "variance_floor": 5e-4, "start": "uniform"}
        | {"init_scale": None, "init_activation": 0.5},
        {},
        {},
    ),
    "vb": ("cross_entropy", {"iterations": 3, "init_scale": 0.025}, {}, {}),
}


def migrated(content: dict[str, Any]) -> dict[str, Any]:
    """`content` in the present format."""
    content = _from_format_1(content) if content["format_version"] == 1 else content
    return _from_format_2(content) if content["format_version"] == 2 else content


def _from_format_2(content: dict[str, Any]) -> dict[str, Any]:
    """Format 2 was classification only, and stored values that the task now chooses by default."""
    values, resolved = flatten(content["config"]) | LACKING[2], dict(content["resolved"])
    for key, usual in {"data.augment.shift": 0.08, "data.normalize": "per_image"}.items():
        if values.get(key) == usual:
            values[key], resolved[key] = None, usual
    # These methods were removed, and "auto" computes the same.
    if values.get("model.convolution") in ("folded", "banded", "spectral"):
        values["model.convolution"] = "auto"
    layers = (resolved.get(name, {}) for name in ("hidden_layer", "class_layer"))
    for options in (values.get("model.routing_options", {}), *layers):
        if options.get("path") in ("tiles", "sums"):
            options["path"] = "auto"
    targets = {
        **{"task": "classification", "shape": (), "dtype": "int32", "outputs": None},
        **{"statistics": {}, "goals": {"accuracy": 1, "balanced_accuracy": 1, "auc": 1}},
    }
    new = {"format_version": 3, "config": values, "resolved": resolved, "targets": targets}
    return content | new


def _from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Format 1 lacks the keys added after a run was made, and some runs lack `resolved`."""
    values = FORMAT_1_DEFAULTS | flatten(content["config"])
    resolved = dict(content.get("resolved") or _left_open(values))
    routing, options = values["model.routing"], dict(values["model.routing_options"])

    if type(count := options.get("iterations")) is int and count > 0:
        values["model.iterations"] = values["model.iterations"] or count
        del options["iterations"]
    if routing in ("dynamic", "modified", "uniform"):
        for layer in resolved.keys() & {"hidden_layer", "class_layer"}:  # an own network has none
            resolved[layer] = {"shared": False} | resolved[layer]

    if form := content.get("preprocessing", {}).get("picture_format"):
        form["drafts"] = form["resize"] == "crop"
        if (form["resize"], form.get("interpolation", "bilinear")) == ("stretch", "bilinear"):
            form["interpolation"] = "bilinear" if form.get("values") == "raw" else "opencv"

    config = values | {"model.routing_options": options}
    added = {"own": {}, "most_labels": 1, "first_format": 1, "starting_weights": "", "code": {}}
    return added | content | {"format_version": 2, "config": config, "resolved": resolved}


def _left_open(values: Mapping[str, Any]) -> dict[str, Any]:
    routing, backbone = values["model.routing"], values["model.backbone"]
    resolved = {
        "model.width": _WIDTHS.get(backbone),
        "train.decay_rate": {"exponential": 0.97, "steps": 0.1}.get(values["train.schedule"]),
    }
    if routing == "pooling":
        return resolved | {"train.loss": "cross_entropy"}
    if routing not in _ROUTINGS:  # a user's routing, whose defaults need an import
        return resolved
    dim = (
        values["model.capsule_dim"] if routing in ("em", "vb") else 16 - 8 * (backbone == "capsnet")
    )
    sizes = {"model.primary_dim": dim, "model.window": 1 if routing == "prototype" else 3}
    return resolved | sizes | _of_routing(routing)


def _of_routing(name: str) -> dict[str, Any]:
    loss, options, hidden, last = _ROUTINGS[name]
    return {"train.loss": loss, "hidden_layer": options | hidden, "class_layer": options | last}


class _Format1Method(Method):
    """Any `**options` counted as `init_length`, and any `route_map` took a `__call__`'s place."""

    @property
    def scales_votes(self) -> bool:
        return self.takes("init_length")

    @property
    def routes_maps(self) -> bool:
        return hasattr(self.layer, "route_map")


def format_1_method(routing: str | type | Method) -> Method:
    """What `find_method` gave in format 1, with the defaults of that time."""
    method = find_method(routing)
    defaults: dict[str, Any] = {"hidden_options": {}}
    for name, (loss, _, hidden, last) in _ROUTINGS.items():
        if issubclass(method.layer, METHODS[name].layer):
            loss = getattr(method.layer, "loss", None) or loss
            defaults = {"loss": loss, "hidden_options": hidden, "class_options": last}
            break
    return _Format1Method(**vars(method) | defaults)


def with_format_1_methods(network: BuildNetwork) -> BuildNetwork:
    """A user's `network`, whose `ConvCapsules` and `ClassCapsules` compute what they did then."""

    def build(spec: Spec, rngs: nnx.Rngs) -> nnx.Module:
        former = METHOD_FINDER.set(format_1_method)
        try:
            return network(spec, rngs)
        finally:
            METHOD_FINDER.reset(former)

    return build
