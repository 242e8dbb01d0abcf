"""The devices and processes that share a run. Weights are replicated and batches are split."""

import logging
import re
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int

from capsjax.config.schema import TrainConfig
from capsjax.data import Split
from capsjax.errors import CapsjaxError
from capsjax.paths import cache_dir
from capsjax.tasks.batch import Batch

logger = logging.getLogger(__name__)


class Devices:
    """Every device of every process, as a mesh with one axis."""

    def __init__(self) -> None:
        self.count, self.processes = jax.device_count(), jax.process_count()
        self.is_primary = jax.process_index() == 0
        # `jax.make_mesh` refuses the GPUs of several hosts, which each have their own slice.
        mesh = Mesh(np.array(jax.devices()), ("batch",), axis_types=(AxisType.Auto,))
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self.split = NamedSharding(mesh, PartitionSpec("batch"))

    def __str__(self) -> str:
        hosts = f" in {self.processes} processes" if self.processes > 1 else ""
        return f"{self.count} x {jax.devices()[0].device_kind}{hosts}"

    def check_batch(self, config: TrainConfig) -> None:
        parts = self.count * config.accumulate
        if config.batch_size % parts:
            also = f" and {config.accumulate} accumulated parts" if config.accumulate > 1 else ""
            raise CapsjaxError(
                f"train.batch_size ({config.batch_size}) does not divide among {self.count} "
                f"devices{also}. Use a multiple of {parts}, such as "
                f"{-(-config.batch_size // parts) * parts}."
            )

    def batch(self, split: Split, rows: Int[np.ndarray, " batch"]) -> Batch:
        """Puts those rows on the devices. Each process reads only its own."""
        return Batch(
            *(
                jax.make_array_from_callback(
                    (len(rows), *array.shape[1:]),
                    self.split,
                    lambda index, array=array: array[rows[index[0]]],  # pyright: ignore[reportOptionalSubscript]
                )
                for array in (split.images, split.labels)
            )
        )

    def replicate(self, arrays: Any) -> Any:
        """Puts arrays that every process holds on every device."""
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, self.replicated, lambda _: x), arrays
        )

    def gather(self, value: int) -> list[int]:
        """Every process's `value`. All must call this."""
        if self.processes == 1:
            return [value]
        return multihost_utils.process_allgather(np.uint32(value)).tolist()

    def on_primary(self, action: Callable[[], object]) -> None:
        """Runs `action` in process 0 alone. If it fails, all stop, and none is left waiting."""
        failed = True
        try:
            if self.is_primary:
                action()
            failed = False
        finally:
            failures = self.gather(failed)
        if any(failures):
            raise CapsjaxError("Process 0 has stopped the run: its message says why.")


def warn_of_emulated_type(dtype: str) -> None:
    """Warns of bfloat16 on NVIDIA cards below compute capability 8, such as Colab's T4."""
    device = jax.local_devices()[0]
    capability = str(getattr(device, "compute_capability", ""))
    if dtype == "bfloat16" and re.match(r"[0-7]\.", capability):
        logger.warning(
            "The %s has no bfloat16 arithmetic, so train.dtype=bfloat16 gains no speed on it, and "
            "may not compile. Use train.dtype=float32.",
            device.device_kind,
        )


def use_compilation_cache() -> None:
    """Keeps compiled programs between runs, unless the user has chosen a place for them.

    It is off with several processes. Only the first writes entries, and a host that compiles for a
    GPU waits for the others' share of the autotuning, which a host with a cache hit never sends.
    """
    if jax.config.values["jax_compilation_cache_dir"] is not None or jax.process_count() > 1:
        return
    # Python 3.14 compresses the entries in a way that older ones cannot read.
    folder = cache_dir("compilation") / str(sys.implementation.cache_tag)
    try:  # on a GPU, a failed write to XLA's part of the cache ends the compilation
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(b"0")
    except OSError as error:
        logger.info(
            "Compiled programs are not kept, since %s cannot be written (%s). "
            "CAPSJAX_CACHE_DIR names another place.",
            folder,
            error.strerror,
        )
        return
    compilation_cache.set_cache_dir(str(folder))
    compilation_cache.reset_cache()  # JAX reads the setting at its first compilation
