"""A user's own augmentation."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Key

from capsjax.errors import CapsjaxError
from capsjax.models import Spec
from capsjax.tasks.batch import Batch

Augment = Callable[[Key[Array, ""], Batch], Batch]


def checked(augment: Augment, spec: Spec) -> Augment:
    """Wraps `augment`, to refuse a result that the network or a loss would misread."""

    def changed(key: Key[Array, ""], batch: Batch) -> Batch:
        if not isinstance(result := augment(key, batch), Batch):
            raise CapsjaxError(
                "augment must return capsjax.training.Batch(inputs, targets), not "
                f"{type(result).__name__}."
            )
        if not all(hasattr(part, "dtype") for part in result):
            raise CapsjaxError("augment must return one array of inputs, and one of targets.")
        inputs, targets = map(jnp.asarray, result)
        if inputs.shape != batch.inputs.shape or not jnp.issubdtype(inputs.dtype, jnp.floating):
            raise CapsjaxError(
                f"augment must return inputs as it gets them, floats of shape "
                f"{batch.inputs.shape}, not {inputs.dtype} of shape {inputs.shape}."
            )
        is_whole, has_classes = jnp.issubdtype(targets.dtype, jnp.integer), spec.outputs is None
        if (is_whole or not has_classes) and targets.shape == batch.targets.shape:
            return Batch(inputs.astype(jnp.float32), targets)
        if not has_classes:
            raise CapsjaxError(
                f"augment must return targets of shape {batch.targets.shape}, not {targets.shape}."
            )
        rows = (len(inputs), len(spec.class_names))
        if targets.shape != rows:
            raise CapsjaxError(
                f"augment must return targets as it gets them, or soft labels of shape {rows}, not "
                f"{targets.dtype} of shape {targets.shape}. jax.nn.one_hot makes rows of classes."
            )
        return Batch(inputs.astype(jnp.float32), targets.astype(jnp.float32))

    return changed
