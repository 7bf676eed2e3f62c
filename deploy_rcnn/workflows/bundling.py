"""`bundle`."""

import json
import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from deploy_rcnn.config import MAX_BATCH
from deploy_rcnn.errors import UserError
from deploy_rcnn.files import PathLike, sha256, write_files
from deploy_rcnn.import_hints import NO_HINTS, ImportHints
from deploy_rcnn.model_files import ENGINE, ONNX, ModelSource, check_hints, kind_of, path_of
from deploy_rcnn.progress import Progress, silent
from deploy_rcnn.runtime.onnx_file import read_exported
from deploy_rcnn.serving import triton
from deploy_rcnn.workflows.exporting import export

log = logging.getLogger(__name__)

CHECKSUMS = Path(".checksums.json")


@dataclass(frozen=True)
class Bundle:
    folder: Path
    commands: dict[str, str]  # serve_onnx, build and serve_plan, to run in the folder


def bundle(
    model: ModelSource,
    output: PathLike,
    *,
    server: str = "triton",
    name: str = "detector",
    batch: int = 8,
    hints: ImportHints = NO_HINTS,
    force: bool = False,
    progress: Progress = silent,
) -> Bundle:
    """Write a model repository and its client into a folder of its own. `batch` is the most images a call."""
    source, folder = path_of(model), Path(output)
    if server != "triton":
        raise UserError(f"A bundle is for triton, not '{server}'.")
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", name, re.ASCII) or not 1 <= batch <= MAX_BATCH:
        raise UserError(f"--name takes letters, digits, _, . and -, and --batch a number from 1 to {MAX_BATCH}.")
    if kind_of(model) == ENGINE:
        raise UserError(
            f"The server has its own TensorRT, which seldom loads another's plan. Give {source}'s ONNX file."
        )
    earlier = _earlier_bundle(folder, source, force)
    if kind_of(model) == ONNX:
        check_hints(hints, source)
        graph, description = read_exported(source)
    else:
        with TemporaryDirectory() as scratch:
            exported = export(model, Path(scratch, "model.onnx"), hints=hints, progress=progress)
            graph, description = read_exported(exported)
    files = triton.files_for(graph, description, name, batch)
    files[CHECKSUMS] = json.dumps({path.as_posix(): sha256(content) for path, content in files.items()}).encode()
    write_files({folder / path: content for path, content in files.items()})
    for path in earlier - set(files):  # of a model with another name, which the server would load too
        (folder / path).unlink()
        with suppress(OSError):
            os.removedirs((folder / path).parent)
    if plan := next(folder.glob("tensorrt/*/1/model.plan"), None):
        log.warning("%s was built from the earlier bundle. Build it again.", plan)
    return Bundle(folder, triton.commands(name, description, batch))


def _earlier_bundle(folder: Path, source: Path, force: bool) -> set[Path]:
    """The files that an earlier bundle left there, unchanged. An edited config, or a plan, is the user's."""
    if folder.is_file():
        raise UserError(f"{folder} is a file. Name a folder.")
    if source.resolve().is_relative_to(folder.resolve()):
        raise UserError(f"{source} is inside {folder}, and could be replaced. Choose another folder.")
    checksums = {}
    with suppress(OSError, ValueError):
        checksums = msgspec.json.decode((folder / CHECKSUMS).read_bytes(), type=dict[str, str])
    ours = set()
    for path in (path for path in folder.rglob("*") if path.is_file() and ".partial" not in path.name):
        name = path.relative_to(folder)
        if name.as_posix() in checksums and checksums[name.as_posix()] == sha256(path.read_bytes()):
            ours.add(name)
        elif not force and not (checksums and name == CHECKSUMS) and "__pycache__" not in name.parts:
            raise UserError(f"{path} is not as an earlier bundle left it. Choose an empty folder, or give --force.")
    return ours
