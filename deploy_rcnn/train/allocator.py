"""Tuning the C library's allocator for the large, short-lived tensors of training on a CPU."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from deploy_rcnn.model.openmp import SLEEPING_TEAM
from deploy_rcnn.process import is_command

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from malloc.h


def _is_only_thread() -> bool:
    return sum(thread.name != SLEEPING_TEAM for thread in threading.enumerate()) == 1


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """glibc returns large blocks to the system at once, and faulting them in again takes an eighth of a step.

    The allocator is the whole process's, so it is left alone in a program that has other threads.
    """
    if platform.libc_ver()[0] != "glibc" or not (is_command.get() or _is_only_thread()):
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
        # Setting any of these ends glibc's own tuning, so take where that ends up.
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)
        libc.malloc_trim(0)
