"""Working ahead of whoever needs the results."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
DECODERS = min(16, CORES)


def prefetch(function: Callable[[T], U], items: Iterable[T], workers: int = DECODERS) -> Generator[U, None, None]:
    """`map` in threads. Unlike `Executor.map` it runs only a few items ahead, so memory stays flat."""
    pending: deque[Future[U]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            while pending and (pending[0].done() or len(pending) > 2 * workers):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
