"""Lets each step on a CPU reuse the memory of the one before."""

import ctypes
import functools
import mmap
import platform

import jax

from capsjax.training.memory import host_memory
from capsjax.training.switches import switch

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # from <malloc.h>
_MADV_HUGEPAGE = 14
_RESERVE = 16 * 2**30  # far more than a step needs, since other blocks fragment the heap
_ASYNC_DISPATCH = "jax_cpu_enable_async_dispatch"


def reuse_memory_on_cpu() -> None:
    """`reuse_memory`, unless JAX has an accelerator or CAPSJAX_REUSE_MEMORY turns it off."""
    if not switch("CAPSJAX_REUSE_MEMORY", default=True) or platform.libc_ver()[0] != "glibc":
        return
    # JAX reads this option when it starts its back ends, which `default_backend` triggers.
    former = jax.config.values[_ASYNC_DISPATCH]
    jax.config.update(_ASYNC_DISPATCH, False)
    if jax.default_backend() == "cpu":
        reuse_memory()
    else:
        jax.config.update(_ASYNC_DISPATCH, former)


@functools.cache
def reuse_memory() -> None:
    """Sets up glibc's allocator for the whole process. It helps only before JAX first computes.

    XLA allocates a step's temporaries anew each time, and glibc hands so large a block back to the
    system. The next step then faults every page in again, which can take a third of its time.
    So this reserves address space in the main heap, which is never handed back. Only the pages
    that get used count as memory, and a block that does not fit is mapped and unmapped as before.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    # Only the main thread allocates from the main heap. A step still computes on every core.
    jax.config.update(_ASYNC_DISPATCH, False)
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    size = ctypes.c_size_t(min(_RESERVE, host_memory() // 2))
    libc.mallopt(_TRIM_THRESHOLD, -1)
    libc.mallopt(_MMAP_THRESHOLD, 32 * 2**20)  # the maximum; setting it stops auto-tuning
    libc.mallopt(_MMAP_MAX, 0)
    if block := libc.malloc(size):
        libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), size, _MADV_HUGEPAGE)
        # Protobuf calls malloc_trim now and then, which cuts off the heap's free end. So one byte
        # stays in use beyond the reserve. Asking for as much again is what places it there.
        libc.realloc(ctypes.c_void_p(libc.malloc(size)), ctypes.c_size_t(1))
        libc.malloc_trim(ctypes.c_size_t(0))
        libc.free(ctypes.c_void_p(block))
    libc.mallopt(_MMAP_MAX, 65536)  # its default
