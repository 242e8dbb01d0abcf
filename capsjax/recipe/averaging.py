"""`train.ema`: a moving average of the weights, which is evaluated in their place."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Int

from capsjax.errors import CapsjaxError
from capsjax.models.blueprint import Blueprint, Weights

_WARM_UP = 9  # keeps the average's mean age at about a tenth of the steps so far


@dataclasses.dataclass(frozen=True)
class Averaging:
    """Which weights are averaged, and over how long. By default none are.

    Attributes:
        oldest: the mean age, in steps, that the average grows to.
        ages: for each averaged weight, the mean age that its current value already has.
    """

    oldest: float = 0.0
    ages: Mapping[str, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, blueprint: Blueprint, trained: Collection[str], decay: float) -> Self:
        """Averages the trained weights, and the batch statistics, which already lag behind."""
        ages = dict.fromkeys(sorted(trained), 0.0)
        ages |= {name: _age(momentum) for name, momentum in blueprint.momenta.items()}
        for name in ages:
            if (dtype := blueprint.shapes[name].dtype).itemsize < 4:
                raise CapsjaxError(
                    f"train.ema needs weights in float32, and {name} is {dtype}, in which the "
                    "average's small steps would be rounded away."
                )
        return cls(_age(decay), ages)

    def init(self, weights: Weights) -> Weights:
        return {name: weights[name] for name in self.ages}

    def update(self, average: Weights, weights: Weights, step: Int[Array, ""]) -> Weights:
        """Updates the average. Step 0 discards it, so the random initialisation never counts."""

        def updated(name: str) -> Array:
            age = jnp.maximum(jnp.minimum(step / _WARM_UP, self.oldest) - self.ages[name], 0)
            # In this form, a weight that never changes stays exactly what it is.
            return weights[name] + age / (age + 1) * (average[name] - weights[name])

        return {name: updated(name) for name in self.ages}


def _age(decay: float) -> float:
    """The mean age, in steps, of the values in a moving average with this decay."""
    return decay / (1 - decay) if decay < 1 else math.inf
