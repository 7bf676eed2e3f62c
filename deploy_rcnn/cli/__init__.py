"""The command line: argument parsing and printing, nothing else."""

import sys

from deploy_rcnn.cli.commands import app
from deploy_rcnn.cli.terminal import show_error, show_remarks
from deploy_rcnn.errors import CheckFailed, UserError


def main(arguments: list[str] | None = None) -> None:
    """Exit status: 0 success, 1 a check failed, 2 bad input or a missing requirement, 3 inconclusive."""
    try:
        with show_remarks():
            app(arguments, prog_name="deploy-rcnn")
    except (UserError, CheckFailed, OSError) as error:
        show_error(str(error))
        sys.exit(1 if isinstance(error, CheckFailed) else 2)
