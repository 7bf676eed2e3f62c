"""What belongs to the whole process, which may be someone else's program: forks, and the garbage collector."""

import ctypes
import gc
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

is_command: ContextVar[bool] = ContextVar("is_command", default=False)
"""True under the command line, where the process is ours alone."""

FORK_REMEDY = 'Start the workers with multiprocessing.get_context("spawn"), and open a Detector in each.'


def after_fork(repair: Callable[[], object]) -> None:
    """Run `repair` in every forked child, which has its parent's locks and none of its other threads."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=repair)


def never_free(inherited: object) -> None:
    """Not even at exit: its destructor would wait for threads, or call a driver, that only the parent has."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


class ForkSafeLock:
    """A reentrant lock that a forked child finds open, whichever thread held it."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __enter__(self) -> None:
        self._locks.setdefault(os.getpid(), threading.RLock()).acquire()

    def __exit__(self, *_: object) -> None:
        self._locks[os.getpid()].release()


_pausing = ForkSafeLock()
_pauses: list[int] = []  # the thread of each pause under way; empty if the program keeps the collector off itself


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pauses on several threads may overlap: the collector comes back when the last one ends."""
    with _pausing:
        if ours := bool(_pauses) or gc.isenabled():
            _pauses.append(threading.get_ident())
            gc.disable()
    try:
        yield
    finally:
        if ours:
            with _pausing:
                _pauses.remove(threading.get_ident())
                if not _pauses:
                    gc.enable()


def _end_pauses_of_lost_threads() -> None:
    if _pauses:
        _pauses[:] = [thread for thread in _pauses if thread == threading.get_ident()]
        if not _pauses:
            gc.enable()


after_fork(_end_pauses_of_lost_threads)
