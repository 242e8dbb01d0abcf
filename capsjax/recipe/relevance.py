"""Finds settings that have no effect on a run, to refuse them or drop them from a recipe."""

import logging
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from types import NoneType
from typing import Any, get_args

from capsjax.config import Config
from capsjax.config.schema import DECAY_RATES, OPTIONS, AugmentConfig, DataConfig
from capsjax.config.validation import ConfigLike, flatten, parse, settings, type_of
from capsjax.errors import CapsjaxError
from capsjax.importing import is_import
from capsjax.layers.methods import METHODS, find_method
from capsjax.models.network import POOLING

logger = logging.getLogger(__name__)


def _keys(section: str, names: str) -> list[str]:
    return [f"{section}.{name}" for name in names.split()]


_SIZES = _keys("model", "capsules primary_dim capsule_dim")
_CAPSULES = _SIZES + _keys("model", "depth window iterations scale_votes decoder")
_OF_A_BACKBONE = _keys("model", "pretrained freeze_backbone")
_AROUND_ANY_NETWORK = _keys("model", "spatial_transformer test_flip")
_OF_A_HEAD = _keys("model", "backbone primary_dim depth window scale_votes")
_OPTIMIZER = _keys("train", "optimizer learning_rate weight_decay schedule decay_rate decay_epochs")


def _off() -> dict[str, Any]:
    """Each key's "off" or "unset" value, or its default if it has neither."""
    values = flatten(Config(data=DataConfig(augment=AugmentConfig())))
    values |= {"train.decay_epochs": (), "train.recipes": ()}
    values |= {key: False for key in values if type_of(key) is bool}
    values |= {key: None for key in values if NoneType in get_args(type_of(key))}
    return values | {"data.augment.shift": 0.0, "model.pretrained": ""}


def replaced_keys(own: Collection[str]) -> dict[str, str]:
    """The config keys that the `own` arguments of `train` replace, each with the reason."""
    model = [key for key in flatten(Config()) if key.startswith("model.")]
    parts = {"network": [x for x in model if x not in _AROUND_ANY_NETWORK], "optimizer": _OPTIMIZER}
    return {key: f"with your own {part}" for part in own for key in parts.get(part, ())}


def idle_keys(config: Config, own: Collection[str] = (), *, imports: bool = True) -> dict[str, str]:
    """The keys whose values change nothing, each with the reason.

    Args:
        config: the run's config. Routing options get dotted keys, as in `settings`.
        own: the arguments of `train` that the run has, such as "network".
        imports: whether a user's routing may be imported, to see which options it takes.
    """
    model, train, idle = config.model, config.train, replaced_keys(own)
    options = [f"{OPTIONS}.{name}" for name in model.routing_options]

    def add(keys: Iterable[str], reason: str) -> None:
        idle.update({key: reason for key in keys if key not in idle})

    routing = f"for the routing {model.routing!r}"
    if "network" in own:
        add(options if model.spatial_transformer else [*options, "train.dtype"], idle[OPTIONS])
    elif model.routing == POOLING:
        sized = ("model.capsules", "model.capsule_dim") if model.architecture else ()
        add([key for key in _CAPSULES + options if key not in sized], routing)
    elif model.routing in METHODS or (imports and is_import(model.routing)):
        method = find_method(model.routing)
        needs = {"model.iterations": "iterations", "model.scale_votes": "init_length"}
        needs |= dict(zip(options, model.routing_options, strict=True))
        add([key for key, option in needs.items() if not method.takes(option)], routing)
        add([] if method.class_poses else ["model.decoder"], routing)
        if model.architecture in ("", "efficient_capsnet") and model.depth == 1:
            fixed = [key for key, option in needs.items() if option in method.class_fixed]
            unsized = [] if method.class_poses or method.matrix_poses else ["model.capsule_dim"]
            add(fixed + unsized, f"{routing} without hidden capsule layers")
    if model.routing in METHODS and model.routing_options.get("init_scale") is not None:
        add([key for key in options if key.endswith(".init_length")], "beside init_scale")
    if model.architecture:
        add(_OF_A_HEAD + _OF_A_BACKBONE, f"for model.architecture={model.architecture}")
    if model.architecture == "segcaps":
        add(_SIZES, "for model.architecture=segcaps, whose capsules follow from model.width")
    if model.depth == 1:
        add(["model.window"], "without hidden capsule layers (model.depth=1)")
    if is_import(model.backbone):
        add(["model.width"], "with your own backbone")
    if train.init_from:
        add(["model.pretrained"], "with train.init_from, whose weights take its place")
    if not model.freeze_backbone or "model.freeze_backbone" in idle:
        add(_keys("train", "views choose recipes"), "without model.freeze_backbone")
    elif train.views == 1:
        changes = [f"data.augment.{name}" for name in vars(config.data.augment) if name != "flip"]
        add(changes, "with train.views=1, whose one view is the image as it is")
    if not (train.choose and train.recipes):
        add(_keys("train", "choose recipes"), "without train.recipes to choose among")
    if Path(config.data.source).is_absolute():
        add(["data.raw_dir"], "for a source that is a path")
    if train.schedule not in DECAY_RATES:
        add(["train.decay_rate"], f"for train.schedule={train.schedule}")
    if train.schedule != "steps":
        add(["train.decay_epochs"], f"for train.schedule={train.schedule}")
    return {key: reason for key, reason in idle.items() if key != OPTIONS}


def warn_of_unscaled_votes(config: Config, own: Collection[str] = ()) -> None:
    """Warns of a custom routing without `init_length`: only its author knows if it needs one."""
    model = config.model
    if "network" in own or not is_import(model.routing):
        return
    method = find_method(model.routing)
    unscaled = tuple(each.layer for each in METHODS.values() if not each.scales_votes)
    may_sum_votes = method.primary == "squashed" and not issubclass(method.layer, unscaled)
    if may_sum_votes and not method.scales_votes:
        logger.warning(
            "%s has no keyword init_length, so it gets neither model.scale_votes nor the starting "
            "size of our weights. If it squashes a sum of votes, a fair comparison needs both: add "
            "that keyword, and start W as routing.init_vote_weights(key, *sizes, "
            "length=init_length).",
            model.routing,
        )


def without(config: Config, keys: Collection[str]) -> Config:
    """`config` with those keys unset or off."""
    unset, options = _off(), config.model.routing_options
    kept = {name: x for name, x in options.items() if f"{OPTIONS}.{name}" not in keys}
    values = {key: unset[key] if key in keys else x for key, x in flatten(config).items()}
    return parse(values | {OPTIONS: kept})


def without_superseded(
    config: Config,
    recipes: Iterable[ConfigLike],
    own: Collection[str] = (),
    typed: Collection[str] = (),
) -> Config:
    """Drops settings that one of `recipes` set and used, but that a later change made useless."""
    values, dropped = settings(config), set()
    idle = idle_keys(config, own).keys() - set(typed)
    for recipe in recipes:
        try:
            recipe = parse(recipe)
        except CapsjaxError:  # a file may leave a key for its user to fill in
            continue
        theirs, unused = settings(recipe), idle_keys(recipe, imports=False)
        dropped |= {key for key in idle - unused.keys() if theirs.get(key) == values[key]}
    return without(config, dropped)


def check_used(
    config: Config,
    own: Collection[str] = (),
    typed: Collection[str] = (),
    kept: Mapping[str, Any] | None = None,
) -> None:
    """Refuses a setting that would have no effect. `typed` are the keys set on the command line.

    `kept` are settings that may stay: a stored run's, or those that a sweep uses elsewhere.

    Config files always set capsule sizes, a network and an optimiser. These may also stay under a
    routing that has no use for them, or when an argument of `train` replaces them.
    """
    values, defaults = settings(config), flatten(Config())
    if f"{OPTIONS}.iterations" in values:
        raise CapsjaxError(f"Set model.iterations in place of {OPTIONS}.iterations.")
    may_stay = replaced_keys(own).keys() - {*_OF_A_BACKBONE, "model.architecture"}
    may_stay |= {"train.recipes"}  # train.choose is their switch
    may_stay |= set() if config.model.architecture == "segcaps" else {*_SIZES}
    may_stay |= {key for key in values if key.startswith(OPTIONS) and "network" in own}
    for key, reason in idle_keys(config, own).items():
        harmless: list[Any] = [_off().get(key, ...), (kept or {}).get(key, ...)]
        if key not in typed:
            harmless.append(values[key] if key in may_stay else defaults.get(key, ...))
        if values[key] not in harmless:
            raise CapsjaxError(f"{key}={values[key]} would do nothing {reason}: unset it.")
    if "augment" in own and config.model.freeze_backbone and config.train.views:
        raise CapsjaxError("augment needs the pixels in every step: set train.views=None.")
