"""The processes of a job on several hosts: joining them, and losing one."""

import contextlib
import importlib.util
import os
import re
from collections.abc import Iterator
from pathlib import Path

import jax

from capsjax.errors import CapsjaxError

_FLAGS = "--coordinator=HOST:PORT, --processes=N and --process-id=I"
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\]):")
_LOST_PEER = re.compile(r"Gloo [\w-]+ failed|remote process exited")  # the second is NCCL's


class ProcessLost(CapsjaxError):
    """Another process of the job has died."""

    def __init__(self, folder: Path) -> None:
        super().__init__(
            "Another process of the job has died or cannot be reached. Start the same command in "
            f"every process again, to resume from the last checkpoint in {folder}."
        )


@contextlib.contextmanager
def explaining_lost_process(folder: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, jax.errors.JaxRuntimeError) as error:
        if not _LOST_PEER.search(str(error)):
            raise
        raise ProcessLost(folder) from error


def compile_alike() -> None:
    """Leaves source locations out of a CPU job's programs, so that every process has the same.

    With jaxlib 0.12, Gloo hangs if the programs differ even in source locations. They do if one
    process finds its program in the compilation cache, or has capsjax at another path.
    """
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        jax.config.update("jax_traceback_in_locations_limit", 0)


def join_cluster(coordinator: str | None, processes: int | None, process_id: int | None) -> int:
    """Starts `jax.distributed`, and returns this process's index.

    Without arguments, JAX reads the job from the environment of SLURM, MPI and others.
    """
    # The preemption service would swallow a SIGTERM that came before the loop's handler is set.
    jax.config.update("jax_enable_preemption_service", False)
    if (coordinator, processes, process_id) == (None, None, None):
        method = _detection_method()
        try:
            jax.distributed.initialize(cluster_detection_method=method)
        except ValueError as error:
            raise CapsjaxError(f"No SLURM or MPI job was found. Pass {_FLAGS}.") from error
        return jax.process_index()
    if coordinator is None or processes is None or process_id is None:
        raise CapsjaxError(f"Pass all three of {_FLAGS}.")
    if not re.fullmatch(r".+:\d+", coordinator):
        raise CapsjaxError(f"--coordinator must be HOST:PORT, not {coordinator!r}.")
    if not 0 <= process_id < processes:
        raise CapsjaxError(f"--process-id must be from 0 to {processes - 1}, not {process_id}.")
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method="deactivate",
        # JAX would listen on every interface, even for a job on one machine.
        coordinator_bind_address=coordinator if _LOOPBACK.match(coordinator) else None,
    )
    return process_id


def _detection_method() -> str | None:
    """Unlike its predecessors, Open MPI 5 leaves process 0's address out of the environment."""
    if "OMPI_COMM_WORLD_SIZE" not in os.environ or "OMPI_MCA_orte_hnp_uri" in os.environ:
        return None
    if importlib.util.find_spec("mpi4py") is None:
        raise CapsjaxError(
            f"Under Open MPI 5, --distributed needs mpi4py: pip install mpi4py. Or pass {_FLAGS}."
        )
    return "mpi4py"
