"""The memory that a step needs, and that a device has."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import psutil

from capsjax.console import in_units
from capsjax.errors import CapsjaxError

_TO_SHRINK = (
    "Try a backbone that downsamples (model.backbone=convnet or resnet18), a routing without votes "
    "(model.routing=modified or prototype), a smaller data.image_size, model.capsules or "
    "train.batch_size, or train.accumulate to split the batch."
)
# The status RESOURCE_EXHAUSTED alone also stands for a full disk.
_OUT_OF_MEMORY = re.compile(
    r"Out of memory|_OUT_OF_MEMORY|RESOURCE_EXHAUSTED.*(out of memory| (to allocate|allocating) )"
)


def step_memory(step: jax.stages.Compiled) -> int:
    """The bytes that a compiled step holds on one device: state, batch and temporaries."""
    sizes: Any = step.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held + sizes.temp_size_in_bytes


def device_memory() -> int:
    """The bytes that one device has. CPU devices share the host's."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    return host_memory() // jax.local_device_count()


def host_memory() -> int:
    """The bytes that the machine has, or the job may use."""
    return min([psutil.virtual_memory().total, *cgroup_limits()])


def cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """The memory limits of this process's cgroup and those above it, such as a SLURM job's."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # cgroup v1 or v2
        for level in (Path(group), *Path(group).parents):
            with contextlib.suppress(OSError, ValueError):  # it is not visible here, or is "max"
                yield int(Path(f"{root}/sys/fs/cgroup/{controllers}/{level}/{name}").read_text())


def check_fits(needed: int) -> None:
    if needed > (available := device_memory()):
        raise CapsjaxError(
            f"A training step needs at least {in_units(needed)} of memory, and a device has "
            f"{in_units(available)}. {_TO_SHRINK}"
        )


@contextlib.contextmanager
def explaining_exhaustion() -> Iterator[None]:
    """Turns running out of memory into advice. `check_fits` cannot foresee other programs."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # later calls raise ValueError
        if isinstance(error, CapsjaxError) or not _OUT_OF_MEMORY.search(str(error)):
            raise
        raise CapsjaxError(
            f"The device has run out of memory. {_TO_SHRINK} On a GPU that other programs use too, "
            "CAPSJAX_DATA_ON_DEVICE=0 keeps the data on the host and scores in smaller batches."
        ) from error
    except MemoryError as error:
        raise CapsjaxError(
            "The machine has run out of memory. Close other programs, or try a smaller "
            "data.image_size or train.batch_size."
        ) from error
