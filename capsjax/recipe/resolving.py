"""Builds a config's network, and everything that trains it."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import optax

from capsjax.config import Config
from capsjax.config.schema import CLASS_TASKS, AugmentConfig, TrainConfig
from capsjax.layers.methods import find_method
from capsjax.models import Blueprint, Network, Spec
from capsjax.models.architectures import find_architecture
from capsjax.models.decoder import Decoder
from capsjax.models.heads import CapsuleHead
from capsjax.models.network import POOLING
from capsjax.models.spec import own_blueprint
from capsjax.recipe.augmenting import Augment
from capsjax.recipe.averaging import Averaging
from capsjax.recipe.defaults import augmentation, resolved_config, resolved_method
from capsjax.recipe.objectives import Losses, find_objective, loss_name, with_decoder, with_task
from capsjax.recipe.optimizers import make_optimizer, make_schedule
from capsjax.recipe.own_parts import Callback, OwnParts
from capsjax.tasks import BaseTask


class Cadence(NamedTuple):
    """When a run logs, evaluates and saves, and when it stops early.

    Attributes:
        best_by: the validation metric that chooses a checkpoint, or "loss".
        target: the value of the task's first goal at which the run ends.
        advice: what to try if the run diverges.
    """

    epochs: int
    log_every: int
    checkpoint_every: int | None
    scored_splits: tuple[str, ...]
    best_by: str
    target: float | None
    advice: str


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The objects that train one network.

    Attributes:
        trained: the names of the weights that the optimiser changes.
        schedule: the learning rate by step; None for a user's own optimiser.
        changes: the random changes to each training image.
        augment: the user's function on a whole batch of pixels, applied after `changes`.
        accumulate: the number of parts that a batch is split into, for gradient accumulation.
    """

    blueprint: Blueprint
    task: BaseTask
    losses: Losses
    trained: Sequence[str]
    optimizer: optax.GradientTransformationExtraArgs
    schedule: optax.Schedule | None
    averaging: Averaging
    callbacks: Sequence[Callback]
    changes: AugmentConfig
    augment: Augment | None
    seed: int
    batch_size: int
    accumulate: int
    cadence: Cadence


def resolve_network(
    config: Config, spec: Spec, resolved: Mapping[str, Any], own: OwnParts
) -> Blueprint:
    """The network's blueprint. `resolved` has the values that the run recorded for unset keys."""
    if own.network is not None:
        return own_blueprint(own.network, spec, config.model, config.train.dtype)
    model, method, dtype = resolved_config(config, resolved).model, None, config.train.dtype
    if model.routing != POOLING:
        method = resolved_method(find_method(own.routing or model.routing), resolved)
    if model.architecture:
        architecture: Any = find_architecture(model)
        return Blueprint(partial(architecture, spec, config=model, method=method, dtype=dtype))
    shape: Any = spec.inputs.shape
    data: Any = {"is_signal": spec.is_signal, "most_labels": spec.most_labels}
    classes = len(spec.class_names) if spec.outputs is None else spec.outputs
    return Blueprint(
        lambda rngs: Network(model, shape, classes, routing=method, dtype=dtype, **data, rngs=rngs)
    )


def resolve(
    config: Config,
    blueprint: Blueprint,
    steps_per_epoch: int,
    own: OwnParts,
    task: BaseTask | None = None,
) -> Recipe:
    """Builds the recipe. Without `task`, it classifies into the network's classes."""
    train = config.train
    task = task or own.task_for(CLASS_TASKS[getattr(blueprint.abstract, "most_labels", 1) > 1])
    optimizer, schedule = own.optimizer, None
    if optimizer is None:
        schedule = make_schedule(train, steps_per_epoch)
        optimizer = make_optimizer(train, schedule)
    if train.clip_norm:
        optimizer = optax.chain(optax.clip_by_global_norm(train.clip_norm), optimizer)
    head = getattr(blueprint.abstract, "head", None)
    default_loss = head.method.loss if isinstance(head, CapsuleHead) else "cross_entropy"
    objective = find_objective(loss_name(train.loss, default_loss, task), steps_per_epoch)
    losses = with_task(objective, task)
    if isinstance(getattr(blueprint.abstract, "decoder", None), Decoder):
        losses = with_decoder(losses, task)
    frozen = ("backbone/",) if config.model.freeze_backbone else ()
    trained = [name for name in blueprint.parameter_names if not name.startswith(frozen)]
    return Recipe(
        blueprint,
        task,
        losses,
        trained,
        optax.with_extra_args_support(optimizer),
        schedule,
        Averaging.of(blueprint, trained, train.ema) if train.ema else Averaging(),
        own.callbacks,
        augmentation(config.data.augment, task),
        own.augment,
        config.seed,
        train.batch_size,
        train.accumulate,
        _cadence(train, task, has_own_optimizer=schedule is None),
    )


def _cadence(train: TrainConfig, task: BaseTask, *, has_own_optimizer: bool) -> Cadence:
    advice = "Try a lower learning rate"
    if train.learning_rate and not has_own_optimizer:
        advice = f"Try a train.learning_rate below {train.learning_rate:g}"
    return Cadence(
        train.epochs,
        train.log_every,
        train.checkpoint_every,
        ("validation", "test") if train.log_test else ("validation",),
        train.best_by or next(iter(task.goals), "loss"),
        train.target_accuracy,
        advice + ", or train.dtype=float32" * (train.dtype != "float32"),
    )
