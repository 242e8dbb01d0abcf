"""The loss that a config names."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from capsjax import losses
from capsjax.errors import CapsjaxError
from capsjax.importing import imported, is_import
from capsjax.models import Output
from capsjax.tasks import MultiLabel, Task

Objective = Callable[[Output, Int[Array, " batch"], Array | None], Float[Array, " batch"]]
"""From the output, the labels and the step, which is None in evaluation, to each example's loss."""

_SPREAD_MARGINS = (0.2, 0.9)
_SPREAD_RAMP_EPOCHS = 10  # fixed, so that a run can be extended


def find_objective(name: str, steps_per_epoch: int) -> Objective:
    if is_import(name):
        return _own(name)
    ramp = optax.linear_schedule(*_SPREAD_MARGINS, _SPREAD_RAMP_EPOCHS * steps_per_epoch)

    def spread(output: Output, labels: Array, step: Array | None) -> Array:
        margin = _SPREAD_MARGINS[1] if step is None else jnp.asarray(ramp(step))
        return losses.spread_loss(output.scores, labels, margin)

    return {
        "margin": lambda output, labels, _: losses.margin_loss(output.scores, labels),
        "spread": spread,
        "cross_entropy": lambda output, labels, _: losses.cross_entropy(output.logits, labels),
        "binary_cross_entropy": lambda output, labels, _: losses.binary_cross_entropy(
            output.logits, labels
        ),
    }[name]


def loss_name(given: str | None, preferred: str, task: Task) -> str:
    """The config's loss, or else the routing's `preferred` one if the task can use it."""
    if given is None:
        return preferred if preferred in task.suitable_losses else task.suitable_losses[-1]
    if not is_import(given) and given not in task.suitable_losses:
        kind = "several labels" if isinstance(task, MultiLabel) else "one label"
        raise CapsjaxError(
            f"The data has {kind} a picture, which train.loss={given} does not suit. Choose from: "
            f"{', '.join(task.suitable_losses)}."
        )
    return given


def _own(name: str) -> Objective:
    function: Any = imported(name, "loss", "function")
    if isinstance(function, type) or not callable(function):
        raise CapsjaxError(f"A loss must be a function of (output, labels), and {name} is not.")
    return lambda output, labels, _: _per_example(function(output, labels), labels, name)


def with_task(objective: Objective, task: Task) -> Objective:
    def combined(output: Output, labels: Array, step: Array | None) -> Array:
        values = task.loss(output, labels, lambda output, labels: objective(output, labels, step))
        return _per_example(values, labels, f"{type(task).__name__}.loss")

    return combined


def _per_example(values: Any, labels: Array, name: str) -> Array:
    if (shape := getattr(values, "shape", None)) != labels.shape[:1]:
        raise CapsjaxError(
            f"The loss {name} must return a value for each example, of shape {labels.shape[:1]}, "
            f"not {type(values).__name__ if shape is None else shape}."
        )
    return values
