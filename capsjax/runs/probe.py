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
    """Some of the network's outputs for fixed noise. Unlike code, they survive a refactoring."""
    return _probed(record, blueprint, weights)[0]


def check_probe(
    folder: Path, record: Record, summary: Mapping[str, Any], blueprint: Blueprint, weights: Weights
) -> None:
    if not (before := summary.get(PROBE)):
        return
    now, has_16_bits = _probed(record, blueprint, weights)
    are_cpus = jax.default_backend() == "cpu" and " x cpu" in summary["devices"]
    tolerance = _IN_16_BITS if has_16_bits else _ON_CPUS if are_cpus else _ON_OTHER_DEVICES
    allowed = tolerance * np.linalg.norm(before) + 1e-6
    if len(before) != len(now) or np.linalg.norm(np.subtract(before, now)) > allowed:
        raise CapsjaxError(
            f"Your code ({', '.join(record.imports.values())}) no longer gives the outputs that "
            f"{folder} had when it finished. Restore the code. To run the old weights through the "
            f"new code on purpose, remove {PROBE!r} from the run's {SUMMARY}."
        )


def _probed(record: Record, blueprint: Blueprint, weights: Weights) -> tuple[list[float], bool]:
    """The probe, and whether the network computes any of it in a 16-bit type."""

    def outputs(weights: Weights, images: np.ndarray) -> list[jax.Array]:
        output = blueprint.network(weights)(images)
        return jax.tree.leaves((output.scores, output.logits))

    noise = np.random.RandomState(0).standard_normal((_IMAGES, *record.spec.inputs.shape))
    arguments = jax.device_get(weights), noise.astype(np.float32)
    lowered, values = jax.jit(outputs).lower(*arguments), []
    for output in lowered.compile()(*arguments):
        spread = np.linspace(0, output.size - 1, min(output.size, _MOST_VALUES), dtype=int)
        values += np.asarray(output, np.float32).ravel()[spread].tolist()
    return [float(f"{x:.6g}") if np.isfinite(x) else 0 for x in values], "f16>" in lowered.as_text()
