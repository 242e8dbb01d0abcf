import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it sets up glibc")

# In a process of its own, since the allocator's settings last.
PROGRAM = """
import ctypes
import os
import jax
from capsjax.training.heap import reuse_memory, reuse_memory_on_cpu

libc = ctypes.CDLL(None)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
{before}
print(libc.malloc(2**27) < libc.sbrk(0), jax.config.values["jax_cpu_enable_async_dispatch"])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "in_heap"),
    [
        ("", False),
        ("reuse_memory()", True),
        ("reuse_memory(); libc.malloc_trim(0)", True),  # as protobuf does every 10,000 messages
        ("reuse_memory_on_cpu()", True),
        ("os.environ['CAPSJAX_REUSE_MEMORY'] = '0'; reuse_memory_on_cpu()", False),
        ("jax.default_backend = lambda: 'gpu'; reuse_memory_on_cpu()", False),
    ],
)
def test_a_large_block_comes_from_the_heap_once_memory_is_reused(before, in_heap):
    program = PROGRAM.format(before=before)
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.strip() == f"{in_heap} {not in_heap}"
