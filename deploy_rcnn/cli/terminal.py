"""Remarks, errors and progress, all on stderr."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich import progress as bars
from rich.console import Console

from deploy_rcnn.progress import Progress

# File and class names are text, never markup; and a path is not broken over lines.
stdout = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
stderr = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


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
    logger.setLevel(logging.INFO)
    logging.getLogger("timm").setLevel(logging.ERROR)  # it warns of the classifier's weights, which a backbone drops
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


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
            tasks[task] = display.add_task(task, total=1 if done else None)
        display.update(tasks[task], completed=done)
        if done >= 1:
            display.remove_task(tasks.pop(task))

    with display if stderr.is_terminal else nullcontext():
        yield report
