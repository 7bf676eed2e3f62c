"""`bundle`."""

import re
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from deploy_rcnn.config import MAX_BATCH
from deploy_rcnn.errors import UserError
from deploy_rcnn.files import PathLike, write_files
from deploy_rcnn.import_hints import NO_HINTS, ImportHints
from deploy_rcnn.model_files import ENGINE, ONNX, check_hints, kind_of
from deploy_rcnn.progress import Progress, silent
from deploy_rcnn.runtime.onnx_file import read_exported
from deploy_rcnn.serving import triton
from deploy_rcnn.workflows.exporting import export


@dataclass(frozen=True)
class Bundle:
    folder: Path
    commands: dict[str, str]  # serve_onnx, build and serve_plan, to run in the folder


def bundle(
    model: PathLike,
    output: PathLike,
    *,
    server: str = "triton",
    name: str = "detector",
    batch: int = 8,
    hints: ImportHints = NO_HINTS,
    progress: Progress = silent,
) -> Bundle:
    """Write a model repository and its client into a new or empty folder. `batch` is the most images a call."""
    source, folder = Path(model), Path(output)
    if server != "triton":
        raise UserError(f"A bundle is for triton, not '{server}'.")
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", name, re.ASCII) or not 1 <= batch <= MAX_BATCH:
        raise UserError(f"--name takes letters, digits, _, . and -, and --batch a number from 1 to {MAX_BATCH}.")
    if kind_of(source) == ENGINE:
        raise UserError(
            f"The server has its own TensorRT, which seldom loads another's plan. Give {source}'s ONNX file."
        )
    if folder.is_file() or any(path.is_file() and ".partial" not in path.name for path in folder.rglob("*")):
        raise UserError(f"{folder} is not an empty folder. Choose another.")
    if kind_of(source) == ONNX:
        check_hints(hints, source)
        graph, description = read_exported(source)
    else:
        with TemporaryDirectory() as scratch:
            exported = export(source, Path(scratch, "model.onnx"), hints=hints, progress=progress)
            graph, description = read_exported(exported)
    write_files({folder / path: content for path, content in triton.files_for(graph, description, name, batch).items()})
    return Bundle(folder, triton.commands(name, description, batch))
