"""Remarks, errors and progress, all on stderr."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from rich import progress as bars
from rich.console import Console

from deploy_rcnn.progress import Progress

# Control characters; those that end a line or reorder it; and a file name's bytes that are not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(value: object) -> str:
    """One line that a terminal shows and does not obey: ESC becomes the four characters `\\x1b`."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), str(value))


def printable_json(document: bytes) -> bytes:
    """The same values. JSON has to escape only the characters before the space."""
    return re.sub("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]", lambda x: f"\\u{ord(x[0]):04x}", document.decode()).encode()


class _Console(Console):
    def print(self, *objects: Any, **options: Any) -> None:
        shown = ("\n".join(map(printable, x.split("\n"))) if isinstance(x, str) else x for x in objects)
        super().print(*shown, **options)


# File and class names are text, never markup; and a path is not broken over lines.
stdout = _Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
stderr = _Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def show_error(message: str) -> None:
    stderr.print(f"error: {message}", style="red")


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() in self.said:  # as when one file is opened twice
            return
        self.said.add(record.getMessage())
        if record.levelno >= logging.WARNING:
            stderr.print(f"warning: {record.getMessage()}", style="yellow")
        else:
            stderr.print(record.getMessage())


@contextmanager
def show_remarks() -> Iterator[None]:
    logger = logging.getLogger("deploy_rcnn")
    handler = _Handler()
    timm = logging.getLogger("timm")
    levels = logger.level, timm.level
    logger.setLevel(logging.INFO)
    timm.setLevel(logging.ERROR)  # it warns of the classifier's weights, which a backbone drops
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(levels[0])
        timm.setLevel(levels[1])


@contextmanager
def progress_bars() -> Iterator[Progress]:
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        bars.TimeRemainingColumn(),
    )
    display = bars.Progress(
        *columns, console=stderr, transient=True, refresh_per_second=4, redirect_stdout=stdout.is_terminal
    )
    tasks: dict[str, bars.TaskID] = {}

    def report(task: str, done: float) -> None:
        if not stderr.is_terminal:
            return
        if task not in tasks:
            tasks[task] = display.add_task(printable(task), total=1 if done else None)
        display.update(tasks[task], completed=done)
        if done >= 1:
            display.remove_task(tasks.pop(task))

    with display if stderr.is_terminal else nullcontext():
        yield report
