"""An engine is a plain TensorRT plan, with its description in NAME.engine.json beside it."""

import shlex
from dataclasses import dataclass
from pathlib import Path

import msgspec

from deploy_rcnn.config import MAX_BATCH, MAX_SIDE, Size, check_range
from deploy_rcnn.description import FORMAT_VERSION, Description, parse_stored
from deploy_rcnn.errors import UserError, require_file
from deploy_rcnn.files import sha256, write_files
from deploy_rcnn.runtime.cuda import Gpu
from deploy_rcnn.runtime.installation import TENSORRT, TENSORRT_RTX
from deploy_rcnn.text_files import MAX_TEXT_BYTES, read_limited

LIBRARY_NAMES = {TENSORRT: "TensorRT", TENSORRT_RTX: "TensorRT-RTX"}


Shape = tuple[int, ...]
SIZE_STEP = 32


@dataclass(frozen=True)
class Shapes:
    """The inputs that an engine takes."""

    batch: int  # the most, if it takes a range
    input_sizes: tuple[Size, ...]  # one for each optimisation profile, in their order
    min_batch: int | None = None
    min_size: Size | None = None  # with it, the first profile is a range

    @property
    def profiles(self) -> list[tuple[Shape, Shape]]:
        """The smallest and the largest batch, height and width of each."""
        smallest = [self.min_size or self.input_sizes[0], *self.input_sizes[1:]]
        pairs = zip(smallest, self.input_sizes, strict=True)
        return [((self.min_batch or self.batch, *low), (self.batch, *high)) for low, high in pairs]

    def profile_for(self, size: Size) -> int:
        return self.input_sizes.index(size) if size in self.input_sizes else 0

    @property
    def accepted_sizes(self) -> tuple[Size, ...]:
        low = self.min_size or self.input_sizes[0]
        high = self.input_sizes[0]
        heights, widths = (range(start, end + 1, SIZE_STEP) for start, end in zip(low, high, strict=True))
        return (*((height, width) for height in heights for width in widths), *self.input_sizes[1:])


@dataclass(frozen=True)
class EngineDescription:
    model: Description
    lowering: str
    batch: int
    input_sizes: tuple[Size, ...]
    library: str  # the name of the Python package
    library_version: str
    gpu: Gpu | None  # None if it was built with no GPU, which TensorRT-RTX does for Ampere and later
    onnx: str  # the file that it was built from, relative to the engine's folder
    onnx_sha256: str
    plan_sha256: str = ""
    min_batch: int | None = None
    min_size: Size | None = None
    for_gpu: int | None = None  # the compute capability, times ten, of another GPU that it was built for
    version_compatible: bool = False
    format_version: int = FORMAT_VERSION

    @property
    def shapes(self) -> Shapes:
        return Shapes(self.batch, self.input_sizes, self.min_batch, self.min_size)

    def __post_init__(self) -> None:
        if self.library not in LIBRARY_NAMES:
            raise UserError(f"'{self.library}' is not a TensorRT library.")
        check_range("batch", (self.batch, self.min_batch or 1), 1, MAX_BATCH)
        check_range("input_sizes", (self.input_sizes, self.min_size or 1), 1, MAX_SIDE)
        if not self.shapes.accepted_sizes:
            raise UserError("Its range of sizes is empty.")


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
        built = self.description
        if fixed := built.model.config.resize.fixed:
            words += ["--size", "{}x{}".format(*fixed)]
        if built.min_size:
            words += ["--size", "{}x{}-{}x{}".format(*built.min_size, *built.input_sizes[0])]
        if built.batch > 1:
            words += ["--batch", f"{built.min_batch}-{built.batch}" if built.min_batch else str(built.batch)]
        if built.model.precision != "fp32":
            words += ["--precision", built.model.precision, "--data", "DATA"]
        return shlex.join(words)


def description_path(engine: Path) -> Path:
    return engine.with_name(engine.name + ".json")


def write_engine(engine: Engine) -> None:
    text = msgspec.json.format(msgspec.json.encode(engine.description))
    # Replacing a large file takes a while. With the plan last, a kill in that time still leaves a matching pair.
    write_files({description_path(engine.path): text + b"\n", engine.path: engine.plan})


def read_engine(path: Path) -> Engine:
    require_file(path)
    beside = description_path(path)
    if not beside.is_file():
        raise UserError(f"{path} needs {beside.name} beside it, for its classes and sizes. `build` writes the two.")
    description = parse_stored(read_limited(beside, MAX_TEXT_BYTES), EngineDescription, beside)
    engine = Engine(path, path.read_bytes(), description)
    if sha256(engine.plan) != engine.description.plan_sha256:
        raise UserError(
            f"{path} is cut short, or is not the engine that {beside.name} describes. "
            f"Copy both again, or run: {engine.rebuild_command}"
        )
    return engine
