"""How long jobs tell their caller where they are. Remarks go to the `deploy_rcnn` logger."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

Progress = Callable[[str, float], None]
"""Called with a task's name and the share of it that is done: 0 if its length is unknown, and 1 at its end."""


def silent(task: str, done: float) -> None:
    """The `Progress` that shows nothing."""


def tracked(items: Iterable[T], total: int, task: str, progress: Progress) -> Iterator[T]:
    for done, item in enumerate(items, start=1):
        progress(task, min(1, done / total))
        yield item


@contextmanager
def step(task: str, progress: Progress) -> Iterator[None]:
    progress(task, 0)
    try:
        yield
    finally:
        progress(task, 1)
