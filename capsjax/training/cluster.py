"""Joins the processes of a job on several hosts."""

import re

import jax

from capsjax.errors import CapsjaxError

_FLAGS = "--coordinator=HOST:PORT, --processes=N and --process-id=I"
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\]):")


def join_cluster(coordinator: str | None, processes: int | None, process_id: int | None) -> int:
    """Starts `jax.distributed`, and returns this process's index.

    Without arguments, JAX reads the job from the environment of SLURM, MPI and others.
    """
    # That service would swallow a SIGTERM that came before the loop is there to hear it.
    jax.config.update("jax_enable_preemption_service", False)
    if (coordinator, processes, process_id) == (None, None, None):
        try:
            jax.distributed.initialize()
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
