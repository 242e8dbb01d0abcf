"""From a config to a network, and to all that trains it."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import optax

from capsjax.config import Config
from capsjax.layers.methods import find_method
from capsjax.models import Blueprint, Network, Spec
from capsjax.models.architectures import find_architecture
from capsjax.models.heads import CapsuleHead
from capsjax.models.network import POOLING
from capsjax.models.spec import own_blueprint
from capsjax.recipe.augmenting import Augment
from capsjax.recipe.averaging import Averaging
from capsjax.recipe.defaults import resolved_config, resolved_method
from capsjax.recipe.objectives import Objective, find_objective, loss_name, with_task
from capsjax.recipe.optimizers import make_optimizer, make_schedule
from capsjax.recipe.own_parts import Callback, OwnParts
from capsjax.tasks import Task


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The objects that train one network.

    Attributes:
        trained: the names of the weights that the optimiser changes.
        schedule: the learning rate by step; None for a user's own optimiser.
        augment: changes a whole batch of pixels, after the config's augmentation.
    """

    blueprint: Blueprint
    task: Task
    objective: Objective
    trained: Sequence[str]
    optimizer: optax.GradientTransformationExtraArgs
    schedule: optax.Schedule | None
    averaging: Averaging
    callbacks: Sequence[Callback]
    augment: Augment | None


def resolve_network(
    config: Config, spec: Spec, resolved: Mapping[str, Any], own: OwnParts
) -> Blueprint:
    """`resolved` is what the config leaves open, as a run has recorded it."""
    if own.network is not None:
        return own_blueprint(own.network, spec, config.model, config.train.dtype)
    model, method, dtype = resolved_config(config, resolved).model, None, config.train.dtype
    if model.routing != POOLING:
        method = resolved_method(find_method(own.routing or model.routing), resolved)
    if model.architecture:
        architecture = find_architecture(model)
        assert method is not None  # it refuses pooling
        return Blueprint(partial(architecture, spec, config=model, method=method, dtype=dtype))
    shape: Any = spec.inputs.shape
    data: Any = {"is_signal": spec.is_signal, "most_labels": spec.most_labels}
    classes = len(spec.class_names)
    return Blueprint(
        lambda rngs: Network(model, shape, classes, routing=method, dtype=dtype, **data, rngs=rngs)
    )


def resolve(
    config: Config, blueprint: Blueprint, steps_per_epoch: int, own: OwnParts, most_labels: int = 1
) -> Recipe:
    optimizer, schedule = own.optimizer, None
    if optimizer is None:
        schedule = make_schedule(config.train, steps_per_epoch)
        optimizer = make_optimizer(config.train, schedule)
    if config.train.clip_norm:
        optimizer = optax.chain(optax.clip_by_global_norm(config.train.clip_norm), optimizer)
    head, task = getattr(blueprint.abstract, "head", None), own.task_for(most_labels)
    default_loss = head.method.loss if isinstance(head, CapsuleHead) else "cross_entropy"
    objective = find_objective(loss_name(config.train.loss, default_loss, task), steps_per_epoch)
    frozen = ("backbone/",) if config.model.freeze_backbone else ()
    trained = [name for name in blueprint.parameter_names if not name.startswith(frozen)]
    return Recipe(
        blueprint,
        task,
        with_task(objective, task),
        trained,
        optax.with_extra_args_support(optimizer),
        schedule,
        Averaging.of(blueprint, trained, config.train.ema) if config.train.ema else Averaging(),
        own.callbacks,
        own.augment,
    )
