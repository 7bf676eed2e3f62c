"""How many cores this process has, and how many threads the caller allows."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from deploy_rcnn.errors import UserError

MAX_THREADS = 1024


def cpu_quota(root: Path = Path("/")) -> float:
    """The cores' worth of time that this process's control groups allow it. Infinite with no quota."""
    quotas = [math.inf]
    with suppress(OSError):
        for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:  # cgroup v2
                mount, files = "sys/fs/cgroup", ["cpu.max"]
            elif "cpu" in controllers.split(","):
                mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            else:
                continue
            # A parent's quota binds too. A container sees its own group at the top of the mount.
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                with suppress(OSError):
                    quota, period = " ".join((root / mount / folder / name).read_text() for name in files).split()
                    if quota not in ("max", "-1"):
                        quotas.append(int(quota) / int(period))
    return min(quotas)


ALLOWED_CPUS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
CORES = math.ceil(min(ALLOWED_CPUS, cpu_quota()))

_limit: ContextVar[int | None] = ContextVar("thread_limit", default=None)


def thread_limit() -> int | None:
    """What `limit_threads` has set for the calling thread."""
    return _limit.get()


@contextmanager
def limit_threads(threads: int | None) -> Iterator[None]:
    """Work that this thread starts in the block, and models that it opens there, compute on so many threads."""
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MAX_THREADS):
        raise UserError(f"The number of threads is a whole number from 1 to {MAX_THREADS}, not {threads!r}.")
    token = _limit.set(threads or _limit.get())
    try:
        yield
    finally:
        _limit.reset(token)
