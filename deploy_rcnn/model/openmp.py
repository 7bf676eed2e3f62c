"""PyTorch's threads on a CPU: how many the calling thread uses, how they wait, and what a fork does to them."""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

from deploy_rcnn.process import ForkSafeLock, after_fork
from deploy_rcnn.threads import ALLOWED_CPUS, CORES, thread_limit

CONTENDED = 0.2  # threads that are ready and have no core, on average
SAMPLE_SECONDS = 0.25  # between two readings of the scheduler
SAMPLING_SHARE = 0.005  # of the time, at most; many threads are read less often
HOLD_SECONDS = 3.0  # how long short spins outlast the contention, at least
SLEEPING_TEAM = "deploy-rcnn sleeping team"  # a thread's name
OMP_PAUSE_SOFT = 1  # from omp.h

_native = ctypes.CDLL(torch._C.__file__)  # also finds the functions of the libraries that it links to


@contextmanager
def _team_of(threads: int) -> Iterator[None]:
    """For the calling thread alone. `torch.set_num_threads` also sets the number that later threads start with."""
    before = torch.get_num_threads()
    with ExitStack() as afterwards:
        if threads != before:
            set_threads = getattr(_native, "omp_set_num_threads", torch.set_num_threads)
            set_threads(threads)
            afterwards.callback(set_threads, before)
            if set_mkl_threads := getattr(_native, "MKL_Set_Num_Threads_Local", None):
                afterwards.callback(set_mkl_threads, set_mkl_threads(threads))
        yield


def _seconds_without_a_core() -> dict[str, float]:
    """For each of this process's threads, from Linux's scheduler. Empty elsewhere."""
    waited = {}
    for task in Path("/proc/self/task").glob("*"):
        with suppress(OSError):
            waited[task.name] = int((task / "schedstat").read_text().split()[1]) / 1e9
    return waited


class _SpinControl:
    """OpenMP's threads spin for milliseconds while they wait for each other, which is quickest on idle cores.

    Beside other jobs they spin on the core that the awaited thread needs, and a step takes ten times as long.
    GNU OpenMP reads its spin count only when it loads, but spins just 100 times while it has more threads than CPUs.
    So for as long as the cores are contended, a team of sleeping threads makes up that number. No result changes.
    """

    def __init__(self) -> None:
        self._lock = ForkSafeLock()
        self._sampled = self._next_sample = time.monotonic()
        self._waited = _seconds_without_a_core()
        self._hold_until = 0.0
        self._holder: threading.Thread | None = None

    @property
    def spins_are_short(self) -> bool:
        return self._holder is not None and self._holder.is_alive()

    def update(self, work_seconds: float) -> None:
        with self._lock:
            now = time.monotonic()
            if now < self._next_sample:
                return
            began = time.thread_time()
            waited = _seconds_without_a_core()
            self._next_sample = now + max(SAMPLE_SECONDS, (time.thread_time() - began) / SAMPLING_SHARE)
            lost = sum(max(0, seconds - self._waited.get(task, 0)) for task, seconds in waited.items())
            contended = lost > CONTENDED * (now - self._sampled)
            self._sampled, self._waited = now, waited
            if not contended:
                return
            self._hold_until = now + max(HOLD_SECONDS, 3 * work_seconds)
            if not self.spins_are_short:
                started = threading.Event()
                self._holder = threading.Thread(None, self._hold_sleeping_team, SLEEPING_TEAM, (started,), daemon=True)
                self._holder.start()
                started.wait()

    def _hold_sleeping_team(self, started: threading.Event) -> None:
        """A team lives as long as the thread that started it."""
        try:
            with _team_of(ALLOWED_CPUS + 1):
                torch.ones(2**17, device="cpu")  # large enough to be filled in parallel
        finally:
            started.set()
        while (left := self._hold_until - time.monotonic()) > 0:
            time.sleep(left)


spin_control = _SpinControl()


@contextmanager
def cpu_threads(threads: int | None = None) -> Iterator[None]:
    """Around PyTorch's work on a CPU. By default it takes the caller's limit, or PyTorch's number within the quota."""
    threads = threads or thread_limit() or min(torch.get_num_threads(), CORES)
    began = time.monotonic()
    with _team_of(threads):
        yield
    if threads > 1:
        spin_control.update(time.monotonic() - began)


# GNU OpenMP would wait for ever in a forked child, for a team that only the parent has. So the forking thread lets its
# team go, and each process starts one when it next needs it. Before OpenMP 5, the child can only do without.
if sys.platform == "linux":
    if hasattr(_native, "omp_pause_resource_all"):
        os.register_at_fork(before=lambda: _native.omp_pause_resource_all(OMP_PAUSE_SOFT))
    else:
        after_fork(lambda: torch.set_num_threads(1))
