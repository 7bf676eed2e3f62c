"""An engine is a plain TensorRT plan, with its description in NAME.engine.json beside it."""

import shlex
from dataclasses import dataclass
from pathlib import Path

import msgspec

from deploy_rcnn.config import Size
from deploy_rcnn.description import FORMAT_VERSION, Description, parse_stored
from deploy_rcnn.errors import UserError, require_file
from deploy_rcnn.files import sha256, write_files
from deploy_rcnn.runtime.cuda import Gpu

TENSORRT, TENSORRT_RTX = "tensorrt", "tensorrt_rtx"
LIBRARY_NAMES = {TENSORRT: "TensorRT", TENSORRT_RTX: "TensorRT-RTX"}
INSTALL_COMMANDS = {TENSORRT: "pip install tensorrt", TENSORRT_RTX: "pip install tensorrt-rtx"}


@dataclass(frozen=True)
class EngineDescription:
    model: Description
    lowering: str
    batch: int
    input_sizes: tuple[Size, ...]  # one for each optimisation profile, in their order
    library: str  # the name of the Python package
    library_version: str
    gpu: Gpu | None  # None if it was built with no GPU, which TensorRT-RTX does for Ampere and later
    onnx: str  # the file that it was built from, relative to the engine's folder
    onnx_sha256: str
    plan_sha256: str = ""
    format_version: int = FORMAT_VERSION

    def __post_init__(self) -> None:
        if self.library not in LIBRARY_NAMES:
            raise UserError(f"'{self.library}' is not a TensorRT library.")


@dataclass(frozen=True)
class Engine:
    path: Path
    plan: bytes
    description: EngineDescription

    @property
    def onnx_path(self) -> Path:
        return self.path.parent / self.description.onnx

    @property
    def rebuild_command(self) -> str:
        words = ["deploy-rcnn", "build", str(self.onnx_path), "-o", str(self.path)]
        if fixed := self.description.model.config.resize.fixed:
            words += ["--size", "{}x{}".format(*fixed)]
        if self.description.batch > 1:
            words += ["--batch", str(self.description.batch)]
        return shlex.join(words)


def description_path(engine: Path) -> Path:
    return engine.with_name(engine.name + ".json")


def write_engine(engine: Engine) -> None:
    text = msgspec.json.format(msgspec.json.encode(engine.description))
    write_files({engine.path: engine.plan, description_path(engine.path): text + b"\n"})


def read_engine(path: Path) -> Engine:
    require_file(path)
    beside = description_path(path)
    if not beside.is_file():
        raise UserError(f"{path} needs {beside.name} beside it, for its classes and sizes. `build` writes the two.")
    engine = Engine(path, path.read_bytes(), parse_stored(beside.read_bytes(), EngineDescription, beside))
    if sha256(engine.plan) != engine.description.plan_sha256:
        raise UserError(
            f"{path} is cut short, or is not the engine that {beside.name} describes. "
            f"Copy both again, or run: {engine.rebuild_command}"
        )
    return engine
