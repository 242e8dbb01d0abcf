import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it sets up glibc")

# In a process of its own, since the allocator's settings last.
PROGRAM = """
import ctypes
from capsjax.training import reuse_memory

libc = ctypes.CDLL(None)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
{before}
print(libc.malloc(2**27) < libc.sbrk(0))
"""


@pytest.mark.parametrize(
    ("before", "in_heap"),
    [
        ("", False),
        ("reuse_memory()", True),
        ("reuse_memory(); libc.malloc_trim(0)", True),  # as protobuf does every 10,000 messages
    ],
)
def test_a_large_block_comes_from_the_heap_once_memory_is_reused(before, in_heap):
    program = PROGRAM.format(before=before)
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.strip() == str(in_heap)
