"""Calling a function in a process of its own.

After an illegal address CUDA is unusable until the process ends, and TensorRT's parser can abort. `multiprocessing`
would not do: it runs the caller's main script again, and a forked process cannot use CUDA.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from tempfile import TemporaryFile
from typing import IO, Any, TypeVar

from deploy_rcnn.errors import CheckFailed, UserError
from deploy_rcnn.progress import Progress

T = TypeVar("T")

LAST_WORDS = 600  # characters of what a crashed process printed
_START = "import sys; sys.path[:] = sys.argv[1:]; from deploy_rcnn.engine.child_process import serve; serve()"


class Crashed(UserError):
    """The child process ended without a result, or with an error that nobody expected."""


def run_in_child(work: Callable[[Progress], T], progress: Progress) -> T:
    """`work(progress)`, with its progress, its remarks and its errors passed on. `work` and its result are pickled."""
    unfinished: set[str] = set()
    with (
        TemporaryFile() as printed,
        subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=printed,
        ) as child,
    ):
        assert child.stdin and child.stdout
        try:
            with suppress(BrokenPipeError):
                _send(child.stdin, (work, logging.getLogger("deploy_rcnn").getEffectiveLevel()))
            while message := _receive(child.stdout):
                match message:
                    case "progress", task, done:
                        unfinished = unfinished - {task} if done >= 1 else unfinished | {task}
                        progress(task, done)
                    case "log", name, level, text:
                        logging.getLogger(name).log(level, "%s", text)
                    case "error", error:
                        raise error
                    case "result", result:
                        return result
            raise Crashed(_cause_of_death(child.wait(), printed))
        finally:
            child.kill()
            with suppress(BrokenPipeError):
                child.stdin.close()
            for task in unfinished:
                progress(task, 1)


def _send(pipe: IO[bytes], message: Any) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> Any:
    with suppress(EOFError, pickle.UnpicklingError):  # the other side is gone
        return pickle.load(pipe)
    return None


def _cause_of_death(status: int, printed: IO[bytes]) -> str:
    printed.seek(0)
    words = " ".join(printed.read().decode(errors="replace").split())[-LAST_WORDS:]
    how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"Its process crashed ({how}). {words}".rstrip()


def serve() -> None:
    """The child's side."""
    to_parent = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not get among the messages
    lock = threading.Lock()

    def send(*message: Any) -> None:
        with lock:
            _send(to_parent, message)

    class Forwarder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            send("log", record.name, record.levelno, record.getMessage())

    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    work, level = pickle.load(sys.stdin.buffer)
    threading.Thread(target=end_with_parent, daemon=True).start()
    logging.getLogger("deploy_rcnn").setLevel(level)
    logging.getLogger("deploy_rcnn").addHandler(Forwarder())
    try:
        send("result", work(lambda task, done: send("progress", task, done)))
    except (UserError, CheckFailed, OSError) as error:
        send("error", error)
    except Exception as error:
        logging.getLogger(__name__).debug("%s", traceback.format_exc())
        send("error", Crashed(f"It stopped on {type(error).__name__}: {error}"))
