"""The command line: argument parsing and printing, nothing else. A workflow loads when its command runs."""

import io
import sys

from typer import Typer

from deploy_rcnn.cli import deploying, running, training
from deploy_rcnn.cli.terminal import show_error, show_remarks
from deploy_rcnn.cli.threads import with_threads_option
from deploy_rcnn.errors import CheckFailed, UserError
from deploy_rcnn.process import is_command

app = Typer(
    help="Train a Faster R-CNN, export it to ONNX, build a TensorRT engine, and prove that they agree.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _name, _command in {
    "demo": training.demo,
    "data": training.data,
    "train": training.train,
    "export": deploying.export,
    "build": deploying.build,
    "predict": running.predict,
    "eval": running.evaluate,
    "parity": running.parity,
    "bench": running.bench,
    "optimize": deploying.optimize,
    "bundle": deploying.bundle,
    "doctor": running.doctor,
}.items():
    app.command(_name)(with_threads_option(_command))  # type: ignore[arg-type]


def main(arguments: list[str] | None = None) -> None:
    """Exit status: 0 success, 1 a check failed, 2 bad input or a missing requirement, 3 inconclusive."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack the letters of a name
    token = is_command.set(True)
    try:
        with show_remarks():
            app(arguments, prog_name="deploy-rcnn")
    except (UserError, CheckFailed, OSError) as error:
        show_error(str(error))
        sys.exit(1 if isinstance(error, CheckFailed) else 2)
    finally:
        is_command.reset(token)
