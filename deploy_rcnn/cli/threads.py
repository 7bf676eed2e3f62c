"""`--threads`, which every command has."""

import inspect
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Annotated, Any

from typer import Option

from deploy_rcnn.threads import limit_threads

Threads = Annotated[int | None, Option(metavar="N", help="CPU threads to compute on. By default, one a core.")]

# Each library reads its own when it loads, which is after the command begins. So do those of a child process.
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "ORT_INTRA_OP_NUM_THREADS",
)


def with_threads_option(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def run(threads: int | None, **arguments: Any) -> None:
        with limit_threads(threads), ExitStack() as afterwards:
            for name in THREAD_VARIABLES if threads else ():
                if name in os.environ:
                    afterwards.callback(os.environ.update, {name: os.environ[name]})
                afterwards.callback(os.environ.pop, name)
                os.environ[name] = str(threads)
            command(**arguments)

    option = inspect.Parameter("threads", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Threads)
    own = inspect.signature(command).parameters.values()
    run.__signature__ = inspect.Signature([*own, option])  # type: ignore[attr-defined]
    run.__annotations__ = command.__annotations__ | {"threads": Threads}
    return run
