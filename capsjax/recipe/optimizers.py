"""The optimiser and its schedule."""

from collections import Counter
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from capsjax.config.schema import DECAY_RATES, MOST_STEPS, TrainConfig
from capsjax.errors import CapsjaxError
from capsjax.layers import ClassCapsules, ConvCapsules
from capsjax.layers.conv import Conv
from capsjax.layers.description import bare_weights_fault
from capsjax.recipe.muon import kernel_muon

_WARM_UP_SHARE = 0.25


def learning_rate(config: TrainConfig, *, is_pretrained: bool = False) -> float:
    """The config's learning rate, or the default. Muon's is too high for pretrained weights."""
    is_high = config.optimizer == "muon" and not (is_pretrained or config.init_from)
    return config.learning_rate or (0.012 if is_high else 0.003)


def make_schedule(config: TrainConfig, steps_per_epoch: int) -> optax.Schedule:
    """The learning rate by step. Only `one_cycle` depends on the run's length."""
    rate, factor = learning_rate(config), config.decay_rate or DECAY_RATES.get(config.schedule, 1)
    match config.schedule:
        case "constant":
            return lambda step: jnp.asarray(rate)
        case "exponential":
            return optax.exponential_decay(rate, steps_per_epoch, factor, staircase=True)
        case "steps":
            drops = Counter(epoch * steps_per_epoch for epoch in config.decay_epochs)
            factors = {step: factor**count for step, count in drops.items() if step <= MOST_STEPS}
            return optax.piecewise_constant_schedule(rate, factors)
        case "one_cycle":
            steps = config.epochs * steps_per_epoch
            if steps > MOST_STEPS:
                raise CapsjaxError(
                    f"train.epochs ({config.epochs:,}) makes {steps:,} steps, and a one_cycle "
                    f"schedule spans at most {MOST_STEPS:,}."
                )
            warm_up = int(_WARM_UP_SHARE * steps)
            return optax.warmup_cosine_decay_schedule(rate / 25, rate, warm_up, steps, rate / 1000)


def make_optimizer(config: TrainConfig, schedule: optax.Schedule) -> optax.GradientTransformation:
    """Builds the optimiser. `adam` and `sgd` add weight decay to the gradient, as PyTorch does."""
    if config.optimizer == "adamw":
        return _adamw(schedule, config.weight_decay)
    if config.optimizer == "muon":
        return _muon(schedule, config.weight_decay)
    update = optax.adam(schedule) if config.optimizer == "adam" else optax.sgd(schedule, 0.9)
    decay = config.weight_decay
    return optax.chain(optax.add_decayed_weights(decay) if decay else optax.identity(), update)


def check_vote_weights(network: nnx.Module, *, is_muon: bool) -> None:
    """Refuses a user's vote weights that nothing would train, or Muon, since ours get AdamW."""
    roles = (x for _, x in nnx.iter_modules(network) if isinstance(x, ClassCapsules | ConvCapsules))
    for layer in (role.layer for role in roles):
        if fault := bare_weights_fault(layer):
            raise CapsjaxError(fault)
        for path, module in nnx.iter_modules(layer) if is_muon else ():
            is_conv = isinstance(module, Conv | nnx.Conv | nnx.ConvTranspose)
            if not is_conv and _is_kernel("/kernel", getattr(module, "kernel", None)):
                name = ".".join(map(str, (type(layer).__name__, *path, "kernel")))
                raise CapsjaxError(
                    f"Muon would take {name} for a convolution's, whereas the built-in routings' "
                    "vote weights get AdamW. Rename it, or set train.optimizer=adamw."
                )


def _is_kernel(name: str, weights: Any) -> bool:
    return name.endswith("/kernel") and len(getattr(weights, "shape", ())) == 4


def _adamw(schedule: optax.Schedule, decay: float) -> optax.GradientTransformation:
    return optax.adamw(
        schedule,
        weight_decay=decay,
        mask=lambda parameters: jax.tree.map(lambda x: x.ndim > 1, parameters),
    )


def _muon(schedule: optax.Schedule, decay: float) -> optax.GradientTransformation:
    """Muon for the convolutions' kernels, with steps of AdamW's size, and AdamW for the rest."""

    def labels(parameters: Any) -> dict[str, str]:
        return {name: "muon" if _is_kernel(name, x) else "adamw" for name, x in parameters.items()}

    muon, adamw = kernel_muon(schedule, decay), _adamw(schedule, decay)
    return optax.partition({"muon": muon, "adamw": adamw}, labels)
