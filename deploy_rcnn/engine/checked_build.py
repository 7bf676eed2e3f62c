"""Building an engine, and trying it against its ONNX file before it gets its name."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from deploy_rcnn.config import Size
from deploy_rcnn.data.shapes import draw_shapes
from deploy_rcnn.description import Description
from deploy_rcnn.engine.lowering import PLUGIN_FREE, PLUGINS
from deploy_rcnn.engine.plan import build_plan, open_stages
from deploy_rcnn.engine.toolchain import Toolchain
from deploy_rcnn.errors import CheckFailed, UserError
from deploy_rcnn.files import sha256
from deploy_rcnn.preprocess import ImageSource, load_image, spread
from deploy_rcnn.progress import Progress, step
from deploy_rcnn.runtime.engine_file import Engine, EngineDescription, write_engine
from deploy_rcnn.runtime.onnx_runtime import OnnxBackend
from deploy_rcnn.runtime.tensorrt import TensorRTBackend
from deploy_rcnn.validate.parity import Comparison, Contender, compare

log = logging.getLogger(__name__)

CHECK_IMAGES = 16


@dataclass(frozen=True)
class BuildJob:
    source: Path
    output: Path
    model: onnx.ModelProto
    description: Description
    batch: int
    input_sizes: tuple[Size, ...]
    images: Sequence[Path]  # to check on; may be empty


@dataclass(frozen=True)
class Built:
    path: Path
    lowering: str
    batch: int
    input_sizes: tuple[Size, ...]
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
    wanted = EngineDescription(
        job.description,
        lowering,
        job.batch,
        job.input_sizes,
        toolchain.library,
        toolchain.version,
        toolchain.gpu,
        onnx=Path(os.path.relpath(job.source.resolve(), job.output.resolve().parent)).as_posix(),
        onnx_sha256=sha256(job.source.read_bytes()),
    )
    with step(f"Building with {toolchain}", progress):
        plan = build_plan(job.model, wanted, toolchain)
    job.output.parent.mkdir(parents=True, exist_ok=True)  # the way back to the ONNX file starts there
    engine = Engine(job.output, plan, replace(wanted, plan_sha256=sha256(plan)))
    check = _check(job, engine, progress) if toolchain.gpu else None
    if check and check.verdict == "fail":
        raise CheckFailed(f"The {lowering} engine differs from {job.source}, so it was not saved. {check.summary}")
    write_engine(engine)
    return Built(job.output, lowering, job.batch, job.input_sizes, str(toolchain), check)


def _check(job: BuildJob, engine: Engine, progress: Progress) -> Comparison:
    rng = np.random.default_rng(0)
    images: list[ImageSource] = [*spread(job.images, CHECK_IMAGES)]
    images = images or [draw_shapes(rng, (480, 640))[0] for _ in range(CHECK_IMAGES)]
    # The images may all be of one shape, and every profile has kernels of its own.
    stretched = [load_image(image).resize(size[::-1]) for size in job.input_sizes for image in images[:2]]
    reference = Contender(job.source, lambda stages: OnnxBackend(job.source, "cpu", stages))
    candidate = Contender(job.output, lambda stages: open_stages(engine) if stages else TensorRTBackend(engine))
    return compare(reference, candidate, [*images, *stretched], progress=progress)
