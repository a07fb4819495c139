"""Suspending the eager release of memory that Dask configures in its workers.

Dask sets ``MALLOC_TRIM_THRESHOLD_``, with which glibc maps every array above 128 KiB anew. The
page faults make a pass over the counts about half as slow again.
"""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # parameters of mallopt(3)
_INITIAL_MMAP_BYTES = 2**17
_MAX_MMAP_BYTES = 2**25  # up to which glibc otherwise raises the threshold by itself


def set_memory_reuse(is_enabled: bool) -> None:
    """Let this process reuse freed arrays as glibc does by default, or restore Dask's setting."""
    trim_bytes = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if not trim_bytes.isdecimal() or platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _MAX_MMAP_BYTES if is_enabled else _INITIAL_MMAP_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MAX_MMAP_BYTES if is_enabled else int(trim_bytes))
    libc.malloc_trim(0)
