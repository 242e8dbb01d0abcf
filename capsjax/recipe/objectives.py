"""The loss that a config names, and what a user's own may see and log."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, Key

from capsjax import losses
from capsjax.config.schema import TARGETS
from capsjax.errors import CapsjaxError
from capsjax.importing import imported, is_import
from capsjax.models import Output
from capsjax.models.decoder import Decoder
from capsjax.tasks import BaseTask
from capsjax.tasks.batch import Batch, Targets

_SPREAD_MARGINS = (0.2, 0.9)
_SPREAD_RAMP_EPOCHS = 10  # fixed, so that a run can be extended
_LOGGED_BY_US = ("accuracy", "epoch", "learning_rate", "loss", "step", "steps")
_OF_SPLITS = ("validation_", "test_")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """What a loss may see beside the output and the labels.

    Attributes:
        step: counted from 0; None on held-out data.
        key: a random key for the loss alone. On held-out data it is always the same.
    """

    step: Int[Array, ""] | None
    key: Key[Array, ""]
    _batch: Batch | None

    @property
    def batch(self) -> Batch:
        """The pixels after all augmentation, and their labels."""
        if self._batch is None:
            raise CapsjaxError(
                "context.batch needs the pixels in every step: set train.views=None."
            )
        return self._batch


Logged = dict[str, Float[Array, ""]]
Objective = Callable[[Output, Targets, Context], tuple[Float[Array, " batch"], Logged]]
"""Gives each example's loss, and the scalars to log."""
Losses = Callable[[Any, Output, Batch, Context], tuple[Float[Array, " batch"], Logged]]
"""Like `Objective`, but of (network, output, batch, context). The training step calls this."""


def built_in_loss(name: str, steps_per_epoch: int) -> Callable[[Output, Targets, Any], Array]:
    """A function of (output, labels, step) to per-example losses. In evaluation, step is None."""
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
        "dice_cross_entropy": lambda output, labels, _: losses.dice_cross_entropy(
            output.logits, labels
        ),
        "squared_error": lambda output, labels, _: _mean_of(jnp.square, output.scores, labels),
        "absolute_error": lambda output, labels, _: _mean_of(jnp.abs, output.scores, labels),
    }[name]


def _mean_of(size: Callable[[Array], Array], scores: Array, targets: Array) -> Array:
    if scores.shape != targets.shape:
        raise CapsjaxError(
            f"Scores of shape {scores.shape} cannot be subtracted from targets of shape "
            f"{targets.shape}. Give the task a loss of its own."
        )
    return size(scores - targets).mean(tuple(range(1, scores.ndim)))


def find_objective(name: str, steps_per_epoch: int) -> Objective:
    if not is_import(name):
        loss = built_in_loss(name, steps_per_epoch)
        return lambda output, labels, context: (loss(output, labels, context.step), {})
    function: Any = imported(name, "loss", "function")
    if isinstance(function, type) or not callable(function):
        raise CapsjaxError(f"A loss must be a function of (output, labels), and {name} is not.")
    return lambda output, labels, context: _call_own(name, function, context, output, labels)


def loss_name(given: str | None, preferred: str, task: BaseTask) -> str:
    """The config's loss, or else the routing's `preferred` one if the task can use it."""
    if given is None:
        return preferred if preferred in task.suitable_losses else task.suitable_losses[-1]
    if not is_import(given) and given not in task.suitable_losses:
        raise CapsjaxError(
            f"The data has {TARGETS[task.kind]}, which train.loss={given} does not suit. Choose "
            f"from: {', '.join(task.suitable_losses)}."
        )
    return given


def with_task(objective: Objective, task: BaseTask) -> Losses:
    def combined(_: Any, output: Output, batch: Batch, context: Context) -> tuple[Array, Logged]:
        by_default: Logged = {}
        labels = task.loss_targets(batch)

        def default(output: Output, labels: Targets) -> Array:
            values, logged = objective(output, labels, context)
            by_default.update(logged)
            return values

        name = f"{type(task).__name__}.loss"
        values, logged = _call_own(name, task.loss, context, output, labels, default)
        if both := by_default.keys() & logged.keys():
            raise CapsjaxError(f"{name} and train.loss both log {min(both)!r}: rename one.")
        return values, by_default | logged

    return combined


def with_decoder(others: Losses, task: BaseTask) -> Losses:
    """Adds the decoder's reconstruction loss. Held-out data decodes the predicted class."""

    def combined(network: Any, output: Output, batch: Batch, context: Context) -> Any:
        values, logged = others(network, output, batch, context)
        decoder: Decoder = network.decoder
        chosen = task.predict(output.scores) if context.step is None else batch.targets
        drawn = decoder.draw(output, chosen)
        # Raw values may lie beyond what it can draw, and would push its weights without end.
        return values + losses.reconstruction_loss(drawn, batch.inputs.clip(0, 1)), logged

    return combined


def _call_own(
    name: str, loss: Any, context: Context, output: Output, labels: Targets, *more: Any
) -> tuple[Float[Array, " batch"], Logged]:
    """Calls a user's loss and checks its result. Passes `context` only if the loss names it."""
    asked = {"context": context} if "context" in inspect.signature(loss).parameters else {}
    result = loss(output, labels, *more, **asked)
    pair: Any = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    values, logged = pair
    if (shape := getattr(values, "shape", None)) != labels.shape[:1]:
        raise CapsjaxError(
            f"The loss {name} must return a value for each example, of shape {labels.shape[:1]}, "
            f"not {type(values).__name__ if shape is None else shape}."
        )
    return values, _means(name, logged, len(labels))


def _means(name: str, logged: Any, examples: int) -> Logged:
    if not isinstance(logged, Mapping) or not all(
        isinstance(key, str)
        and (isinstance(x, int | float) or getattr(x, "shape", None) in ((), (examples,)))
        for key, x in logged.items()
    ):
        raise CapsjaxError(
            f"Beside its values, the loss {name} may return only a dict to log, which has under "
            "each name a number, or one for each example."
        )
    if taken := [key for key in logged if key in _LOGGED_BY_US or key.startswith(_OF_SPLITS)]:
        raise CapsjaxError(f"The loss {name} logs {taken[0]!r}, as capsjax may: rename it.")
    return {key: jnp.asarray(x, jnp.float32).mean() for key, x in logged.items()}
