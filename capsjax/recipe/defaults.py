"""Fills in a config's unset keys. A run records them, so later changes of default spare it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from capsjax.config import Config
from capsjax.config.schema import (
    DECAY_RATES,
    RECONSTRUCTION,
    REGRESSION,
    SEGMENTATION,
    TARGETS,
    USUAL_SHIFT,
    AugmentConfig,
)
from capsjax.config.validation import flatten, parse
from capsjax.data.segmentation.drawing import CHANGES
from capsjax.errors import CapsjaxError, unknown
from capsjax.importing import is_import
from capsjax.layers.description import Method, layer_options
from capsjax.layers.methods import METHODS, find_method
from capsjax.models.architectures import find_architecture
from capsjax.models.architectures.base import Segmenting
from capsjax.models.backbones import BACKBONES
from capsjax.models.backbones.base import Backbone
from capsjax.models.heads import PoolingHead, primary_dim
from capsjax.models.network import POOLING
from capsjax.recipe.optimizers import learning_rate
from capsjax.tasks import BaseTask, Task

BY_DATA = ("data.balanced", "train.best_by", "data.normalize")  # if unset, the data decides these
_UNEVEN = 5  # classes are uneven if the largest has over this many times the smallest's images


def defaults_of(config: Config, *, has_own_network: bool = False) -> dict[str, Any]:
    """The value of each key that may be unset, and every option of each kind of routing layer."""
    model, train, backbone = config.model, config.train, BACKBONES.get(config.model.backbone)
    architecture = find_architecture(model) if model.architecture else None
    sized = architecture or backbone
    resolved: dict[str, Any] = {
        "model.width": model.width or (sized and sized.default_width),
        "train.learning_rate": learning_rate(train, is_pretrained=bool(model.pretrained)),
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
        del options["path"]  # it changes no result, and may differ on a resume
    if is_import(model.routing):
        resolved["lenient_routing"] = False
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


def check_network_suits(config: Config, task: str) -> None:
    """Refuses segmentation without a segmenting network, and such a network for any other task."""
    model = config.model
    segments = bool(model.architecture) and issubclass(find_architecture(model), Segmenting)
    if task == SEGMENTATION and not segments:
        raise CapsjaxError("This network cannot predict masks. Start from --config=segment.")
    if segments and task != SEGMENTATION:
        raise CapsjaxError(
            f"model.architecture={model.architecture} needs train.task=segmentation."
        )


def defaults_for_task(config: Config, task: BaseTask, has_columns: bool = False) -> dict[str, Any]:
    """The defaults that depend on the task. Refuses settings that have no meaning for it.

    A signal in a table `has_columns`, each of which may mean one thing, so it is not shifted.
    """
    data, model, train = config.data, config.model, config.train
    if train.best_by not in (None, "loss", *task.goals):
        raise unknown("train.best_by", train.best_by, [*task.goals, "loss"])
    meaningless = {
        "data.balanced": data.balanced,
        "model.decoder": model.decoder,
        "train.target_accuracy": train.target_accuracy,
        "model.test_flip": model.test_flip and task.kind != REGRESSION,
        # cached features have no pixels
        "train.views": train.views and task.kind == RECONSTRUCTION,
    }
    if task.kind == SEGMENTATION:
        meaningless["model.spatial_transformer"] = model.spatial_transformer
        for name, off in vars(AugmentConfig()).items():
            is_set = getattr(data.augment, name) not in (None, off)
            meaningless[f"data.augment.{name}"] = is_set and name not in CHANGES
    for key, is_set in meaningless.items():
        if is_set and not isinstance(task, Task):
            raise CapsjaxError(
                f"{key} has no meaning for data with {TARGETS[task.kind]}: unset it."
            )
    first_goal = next(iter(task.goals), "loss")
    if train.target_accuracy and first_goal != "accuracy":
        raise CapsjaxError(
            f"train.target_accuracy needs a task whose first goal is accuracy, not {first_goal}."
        )
    # A single validation image has a loss, but no R².
    best_by = "loss" if task.kind == REGRESSION else first_goal
    shift = data.augment.shift if has_columns else augmentation(data.augment, task).shift
    return {
        "data.augment.shift": shift or 0.0,
        "data.balanced": False,
        "train.best_by": train.best_by or best_by,
    }


def augmentation(changes: AugmentConfig, task: BaseTask) -> AugmentConfig:
    """`changes` with its default shift, which is 0 if the targets may depend on position."""
    usual = USUAL_SHIFT * task.targets_survive_moves
    return dataclasses.replace(changes, shift=usual) if changes.shift is None else changes


def defaults_for_classes(config: Config, counts: np.ndarray, *, exclusive: bool) -> dict[str, Any]:
    """For uneven classes, defaults to balanced batches, and checkpoints by balanced accuracy."""
    is_uneven, train = bool(counts.max() > _UNEVEN * counts.min()), config.train
    balanced = is_uneven if config.data.balanced is None else config.data.balanced
    by_class = is_uneven and balanced and exclusive
    best_by = train.best_by or ("balanced_accuracy" if by_class else "accuracy")
    return {"data.balanced": balanced, "train.best_by": best_by}


def resolved_config(config: Config, resolved: Mapping[str, Any]) -> Config:
    values = flatten(config)
    return parse({key: resolved.get(key) if x is None else x for key, x in values.items()})


def resolved_method(method: Method, resolved: Mapping[str, Any]) -> Method:
    return dataclasses.replace(
        method,
        hidden_options=resolved.get("hidden_layer", method.hidden_options),
        class_options=resolved.get("class_layer", method.class_options),
    )
