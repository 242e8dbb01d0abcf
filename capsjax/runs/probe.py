"""Tells whether a user's code still computes the network that a run's weights were trained for."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from capsjax.errors import CapsjaxError
from capsjax.models.blueprint import Blueprint, Weights
from capsjax.runs.record import SUMMARY, Record

PROBE = "probe"  # its key in the summary
_IMAGES, _MOST_VALUES = 2, 32
# The room for rounding, as a share of the values' norm. Accelerators multiply in fewer bits.
_ON_CPUS, _ON_OTHER_DEVICES, _IN_16_BITS = 0.002, 0.02, 0.1


def probe_of(record: Record, blueprint: Blueprint, weights: Weights) -> list[float]:
    """Some of the network's logits for fixed noise. Unlike code, they survive a refactoring."""

    @jax.jit
    def logits(weights: Weights, images: np.ndarray) -> jax.Array:
        output = blueprint.network(weights)(images)
        return (output.scores if output.logits is None else output.logits).astype("float32")

    noise = np.random.RandomState(0).standard_normal((_IMAGES, *record.spec.inputs.shape))
    values = np.ravel(logits(jax.device_get(weights), noise.astype(np.float32)))
    values = values[np.linspace(0, len(values) - 1, min(len(values), _MOST_VALUES), dtype=int)]
    return [float(f"{x:.6g}") for x in np.where(np.isfinite(values), values, 0)]


def check_probe(folder: Path, record: Record, summary: Mapping[str, Any], now: list[float]) -> None:
    are_cpus = jax.default_backend() == "cpu" and " x cpu" in summary["devices"]
    tolerance = _ON_CPUS if are_cpus else _ON_OTHER_DEVICES
    tolerance = tolerance if record.config.train.dtype == "float32" else _IN_16_BITS
    allowed = tolerance * np.linalg.norm(before := summary[PROBE]) + 1e-6
    if len(before) != len(now) or np.linalg.norm(np.subtract(before, now)) > allowed:
        raise CapsjaxError(
            f"Your code ({', '.join(record.imports.values())}) no longer gives the outputs that "
            f"{folder} had when it finished. Restore the code. To run the old weights through the "
            f"new code on purpose, remove {PROBE!r} from the run's {SUMMARY}."
        )
