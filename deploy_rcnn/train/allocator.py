"""Tuning the C library's allocator for the large, short-lived tensors of training on a CPU."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from malloc.h


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """glibc returns large blocks to the system at once, and faulting them in again takes an eighth of a step."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    libc.mallopt(M_MMAP_MAX, 0)
    try:
        yield
    finally:
        libc.mallopt(M_TRIM_THRESHOLD, 2**26)
        libc.mallopt(M_MMAP_MAX, 2**16)
        libc.mallopt(
            M_MMAP_THRESHOLD, 2**25
        )  # setting any of these ends glibc's own tuning, so take where that ends up
        libc.malloc_trim(0)
