"""A run's folder: one process trains in it at a time, and an earlier run is replaced only on request."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from deploy_rcnn import run_files
from deploy_rcnn.errors import UserError
from deploy_rcnn.files import writing
from deploy_rcnn.outputs import check_replaceable

LOCK = ".lock"


def check_unused(folder: Path) -> None:
    if taken := next((folder / name for name in run_files.ALL if (folder / name).exists()), None):
        raise UserError(f"{taken} exists. Give --resume to go on with it, another --out, or --force to replace it.")


@contextmanager
def claimed(folder: Path, resume: bool, force: bool, inputs: Iterable[Path]) -> Iterator[None]:
    """The system releases the lock when the process ends, so a killed run leaves none."""
    if os.environ.get("RANK", "0") != "0":  # under torchrun, the first process holds it for all
        yield
        return
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            _acquire(lock, folder)
        if force:
            _remove_run(folder, inputs)
        elif not resume:
            check_unused(folder)
        yield
    finally:
        lock.release()


def _acquire(lock: FileLock, folder: Path) -> None:
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"Another process is training in {folder}. Wait for it, or choose another --out.") from None


def _remove_run(folder: Path, inputs: Iterable[Path]) -> None:
    """The plots are only drawn anew, since their folder may hold others."""
    files = [*(folder / name for name in run_files.ALL), *folder.glob("tensorboard/events.out.tfevents.*")]
    files = [path for path in files if path.is_file()]
    check_replaceable(files, [path for path in inputs if path.is_file()], force=True)
    for path in files:
        path.unlink()
