"""Working ahead of whoever needs the results."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

from deploy_rcnn.errors import UserError
from deploy_rcnn.threads import CORES, thread_limit

T = TypeVar("T")
U = TypeVar("U")

MAX_WORKERS = 16


def prefetch(function: Callable[[T], U], items: Iterable[T], workers: int | None = None) -> Generator[U, None, None]:
    """`map` in threads, by default one a core. Unlike `Executor.map` it runs only a few ahead, so memory stays flat."""
    workers = min(MAX_WORKERS, workers or thread_limit() or CORES)
    process = os.getpid()
    pending: deque[Future[U]] = deque()

    def oldest() -> Generator[U, None, None]:
        yield pending.popleft().result()
        if os.getpid() != process:
            raise UserError("This stream began before the process forked, and lost its threads. Start a new one here.")

    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(copy_context().run, function, item))
            while pending and (pending[0].done() or len(pending) > 2 * workers):
                yield from oldest()
        while pending:
            yield from oldest()
