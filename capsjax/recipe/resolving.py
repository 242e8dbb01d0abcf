"""From a config to a network, and to all that trains it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import optax

from capsjax.config import Config
from capsjax.layers.methods import find_method
from capsjax.models import Blueprint, Network, Spec
from capsjax.models.heads import CapsuleHead
from capsjax.models.network import POOLING
from capsjax.models.spec import own_blueprint
from capsjax.recipe.defaults import resolved_config, resolved_method
from capsjax.recipe.objectives import Objective, find_objective, with_task
from capsjax.recipe.optimizers import make_optimizer, make_schedule
from capsjax.recipe.own_parts import Callback, OwnParts
from capsjax.tasks import Task


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The objects that train one network.

    Attributes:
        trained: the names of the weights that the optimiser changes.
        schedule: the learning rate by step; None for a user's own optimiser.
    """

    blueprint: Blueprint
    task: Task
    objective: Objective
    trained: Sequence[str]
    optimizer: optax.GradientTransformationExtraArgs
    schedule: optax.Schedule | None
    callbacks: Sequence[Callback]


def resolve_network(
    config: Config, spec: Spec, resolved: Mapping[str, Any], own: OwnParts
) -> Blueprint:
    """`resolved` is what the config leaves open, as a run has recorded it."""
    if own.network is not None:
        return own_blueprint(own.network, spec)
    model, method = resolved_config(config, resolved).model, None
    if model.routing != POOLING:
        method = resolved_method(find_method(own.routing or model.routing), resolved)
    shape: Any = spec.inputs.shape
    classes, dtype = len(spec.class_names), config.train.dtype
    return Blueprint(
        lambda rngs: Network(
            model, shape, classes, routing=method, dtype=dtype, is_signal=spec.is_signal, rngs=rngs
        )
    )


def resolve(config: Config, blueprint: Blueprint, steps_per_epoch: int, own: OwnParts) -> Recipe:
    optimizer, schedule = own.optimizer, None
    if optimizer is None:
        schedule = make_schedule(config.train, steps_per_epoch)
        optimizer = make_optimizer(config.train, schedule)
    head, task = getattr(blueprint.abstract, "head", None), own.task or Task()
    default_loss = head.method.loss if isinstance(head, CapsuleHead) else "cross_entropy"
    objective = find_objective(config.train.loss or default_loss, steps_per_epoch)
    frozen = ("backbone/",) if config.model.freeze_backbone else ()
    return Recipe(
        blueprint,
        task,
        with_task(objective, task),
        [name for name in blueprint.parameter_names if not name.startswith(frozen)],
        optax.with_extra_args_support(optimizer),
        schedule,
        own.callbacks,
    )
