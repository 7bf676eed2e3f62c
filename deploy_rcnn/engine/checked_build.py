"""Building an engine, and trying it against its ONNX file before it gets its name."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from deploy_rcnn.config import Size
from deploy_rcnn.data.shapes import drawn_pictures
from deploy_rcnn.engine.lowering import PLUGIN_FREE, PLUGINS
from deploy_rcnn.engine.plan import build_plan
from deploy_rcnn.engine.toolchain import Toolchain
from deploy_rcnn.engine.twin import Twin
from deploy_rcnn.errors import CheckFailed, UserError
from deploy_rcnn.files import sha256
from deploy_rcnn.folders import spread
from deploy_rcnn.precision.reduction import Reduction
from deploy_rcnn.preprocess import ImageSource, load_image
from deploy_rcnn.progress import Progress
from deploy_rcnn.runtime.engine_file import Engine, EngineDescription, Shapes, write_engine
from deploy_rcnn.runtime.onnx_file import description_of
from deploy_rcnn.runtime.onnx_runtime import OnnxBackend
from deploy_rcnn.runtime.tensorrt import TensorRTBackend
from deploy_rcnn.validate.comparison import Comparison
from deploy_rcnn.validate.contenders import Contender
from deploy_rcnn.validate.parity import compare

log = logging.getLogger(__name__)

CHECK_IMAGES = 16


@dataclass(frozen=True)
class BuildJob:
    source: Path
    output: Path
    model: onnx.ModelProto  # in the engine's precision
    shapes: Shapes
    images: Sequence[Path]  # to check on; may be empty
    reduction: Reduction


@dataclass(frozen=True)
class Built:
    path: Path
    lowering: str
    batch: int
    input_sizes: tuple[Size, ...]
    min_batch: int | None
    min_size: Size | None
    precision: str
    library: str | None = None  # None if the graph was only lowered
    check: Comparison | None = None  # None with no GPU to run it on


def build_engine(job: BuildJob, toolchain: Toolchain, lowering: str | None, progress: Progress) -> Built:
    """With no `lowering`, it takes plugins where they are supported, build and agree; and else goes without."""
    if lowering == PLUGINS and toolchain.why_no_plugins:
        raise UserError(f"Cannot build with plugins: {toolchain.why_no_plugins}. Use --lowering plugin-free.")
    if lowering is None and toolchain.why_no_plugins:
        log.info("Building plugin-free: %s.", toolchain.why_no_plugins)
    elif lowering is None:
        try:
            return _attempt(job, toolchain, PLUGINS, progress)
        except (UserError, CheckFailed) as error:
            log.warning("The plugins did not work, so the engine is built plugin-free. %s", error)
    return _attempt(job, toolchain, lowering or PLUGIN_FREE, progress)


def _attempt(job: BuildJob, toolchain: Toolchain, lowering: str, progress: Progress) -> Built:
    description, shapes = description_of(job.model), vars(job.shapes)
    wanted = EngineDescription(
        model=description,
        lowering=lowering,
        library=toolchain.library,
        library_version=toolchain.version,
        gpu=toolchain.gpu,
        onnx=Path(os.path.relpath(job.source.resolve(), job.output.resolve().parent)).as_posix(),
        onnx_sha256=sha256(job.source.read_bytes()),
        for_gpu=toolchain.other_gpu,
        version_compatible=toolchain.version_compatible,
        **shapes,
    )
    plan = build_plan(job.model, wanted, toolchain, progress)
    engine = Engine(job.output, plan, replace(wanted, plan_sha256=sha256(plan)))
    check = _check(job, engine, progress) if toolchain.runs_here else None
    if check and check.verdict == "fail":
        raise CheckFailed(f"The {lowering} engine differs from {job.source}, so it was not saved. {check.summary}")
    if check and job.reduction.evidence:
        with TensorRTBackend(engine) as backend:
            scored = replace(description, ap_drop=job.reduction.confirm("The engine", backend))
        engine = replace(engine, description=replace(engine.description, model=scored))
    write_engine(engine)
    return Built(job.output, lowering, precision=description.precision, library=str(toolchain), check=check, **shapes)


def _check(job: BuildJob, engine: Engine, progress: Progress) -> Comparison:
    images: list[ImageSource] = [*(spread(job.images, CHECK_IMAGES) or drawn_pictures(CHECK_IMAGES))]
    # The images may all be of one shape, and every profile has kernels of its own.
    stretched = [load_image(image).resize(size[::-1]) for size in job.shapes.input_sizes for image in images[:2]]
    reference = Contender(job.source, lambda stages: OnnxBackend(job.source, "cpu", stages))
    candidate = Contender(
        job.output, lambda stages: Twin(engine, job.model) if stages else TensorRTBackend(engine), cheap_stages=False
    )
    return compare(reference, candidate, [*images, *stretched], progress=progress)
