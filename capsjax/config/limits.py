"""The most that a config may ask for. Far beyond it, tracing or decoding would never end.

The limits are for new work: a stored run opens and resumes with the values that it has.
"""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from capsjax.errors import CapsjaxError

MOST_STEPS = 2**31 - 1  # the step is an int32

# The schema's types bound the shares and the seed, and train.accumulate must divide the batch.
LIMITS = {
    "data.image_size": 4096,
    "data.crop_size": 4096,
    "data.folds": 1000,
    "data.augment.pad": 1024,
    "data.augment.rotation": 360,
    "data.augment.gamma": 10,
    "model.width": 8192,
    "model.iterations": 1000,
    "model.capsules": 4096,
    "model.primary_dim": 1024,
    "model.capsule_dim": 1024,
    "model.depth": 100,
    "model.window": 32,
    "train.epochs": MOST_STEPS,
    "train.max_steps": MOST_STEPS,
    "train.min_epoch_steps": 2**20,
    "train.views": 1000,
    "train.batch_size": 2**20,
    "train.learning_rate": 1000,
    "train.weight_decay": 1000,
    "train.decay_epochs": MOST_STEPS,
    "train.log_every": MOST_STEPS,
    "train.checkpoint_every": MOST_STEPS,
}
_OPTIONS = "model.routing_options"
_MOST_OPTION = 10**6  # the built-in routings' gains, scales and floors


def check_limits(values: Mapping[str, Any], stored: Mapping[str, Any] | None = None) -> None:
    """Refuses a number beyond its limit, unless `stored` has it too. Both are by dotted key."""
    stored = stored or {}
    for key, most in LIMITS.items():
        numbers = values[key] if isinstance(values[key], tuple) else [values[key] or 0]
        if max(numbers, default=0) > most and values[key] != stored.get(key):
            raise CapsjaxError(f"{key} must be at most {most:,}, not {values[key]}.")
    for name, value in values[_OPTIONS].items() if values[_OPTIONS] != stored.get(_OPTIONS) else ():
        is_ours = name == "iterations" or ":" not in values["model.routing"]
        most = LIMITS["model.iterations"] if name == "iterations" else _MOST_OPTION
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if is_ours and is_number and not 0 < value <= most:  # pyright: ignore[reportOperatorIssue]
            raise CapsjaxError(
                f"{_OPTIONS}.{name} must be above 0 and at most {most:,}, not {value}."
            )
