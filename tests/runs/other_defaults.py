"""A later release, in which every default has changed."""

import dataclasses

from capsjax.config import Config, schema
from capsjax.config.validation import flatten, parse
from capsjax.layers.methods import METHODS
from capsjax.models.architectures import ARCHITECTURES
from capsjax.models.backbones import BACKBONES

# Numbers and switches change by rule.
_OTHERS = {
    **dict.fromkeys(("source", "raw_dir", "image_dir", "init_from", "pretrained"), "elsewhere"),
    **dict.fromkeys(("path_column", "label_column", "group_column", "label_separator"), "x"),
    **dict.fromkeys(("image_size", "crop_size", "width", "primary_dim", "max_steps"), 9),
    **dict.fromkeys(("folds", "window", "iterations", "checkpoint_every"), 5),
    **dict.fromkeys(("decay_rate", "target_accuracy", "init_scale", "learning_rate"), 0.3),
    **{"pattern": "{class}/*", "axes": "length", "split_column": "x", "unknown_labels": "drop"},
    **dict.fromkeys(("clip_norm", "ema", "shift"), 0.3),
    **{"task": "regression", "ignore_label": "1", "mask_threshold": "2"},
    **{"fold": 1, "views": 2, "decay_epochs": (1,), "routing_options": {"gain": 3}},
    **{"interpolation": "lanczos", "normalize": "unit", "values": "raw", "resize": "pad"},
    **{"encoding": "cp1251", "balanced": True, "backbone": "resnet20", "routing": "uniform"},
    **{"convolution": "lax", "architecture": "matrix_capsules", "dtype": "bfloat16"},
    **{"loss": "spread", "optimizer": "sgd", "schedule": "steps", "best_by": "accuracy"},
    **{"crop_scale": 0.5, "accumulate": 5, "choose": True, "recipes": ({"name": "x"},)},
    **{"reading": "sum", "start": "ones", "activation": "softmax"},
}


def _other(name, value):
    if name in _OTHERS:
        return _OTHERS[name]
    if name == "squash":
        return "exp_squash" if value == "squash" else "squash"
    if isinstance(value, bool):
        return not value
    return value + (1 if isinstance(value, int) else 0.1)


def change_every_default(monkeypatch):
    values = flatten(Config())
    others = {key: _other(key.rpartition(".")[2], value) for key, value in values.items()}
    assert all(others[key] != values[key] for key in values)
    other = parse(others | {"train.views": None})  # which a decoder cannot have
    other = dataclasses.replace(other, train=dataclasses.replace(other.train, views=2))
    for section in (other, other.data, other.data.augment, other.model, other.train):
        defaults = tuple(getattr(section, field.name) for field in dataclasses.fields(section))
        monkeypatch.setattr(type(section).__init__, "__defaults__", defaults)
    assert flatten(Config()) == others

    for name, method in METHODS.items():
        keywords = method.layer.__init__.__kwdefaults__
        options = {x: _other(x, keywords[x]) for x in keywords.keys() - {"dtype", "path"}}
        monkeypatch.setattr(method.layer.__init__, "__kwdefaults__", keywords | options)
        loss = "margin" if method.loss != "margin" else "spread"
        roles = {"hidden_options": options, "class_options": options}
        monkeypatch.setitem(
            METHODS, name, dataclasses.replace(method, loss=loss, window=5, **roles)
        )
    for kind in (*BACKBONES.values(), *ARCHITECTURES.values()):
        monkeypatch.setattr(kind, "default_width", 12)
        monkeypatch.setattr(kind, "primary_dim", 9, raising=False)
    for schedule in schema.DECAY_RATES:
        monkeypatch.setitem(schema.DECAY_RATES, schedule, 0.3)
