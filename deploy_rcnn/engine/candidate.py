"""One candidate engine: built, compared with its ONNX file, scored and timed. This runs in a child process."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from deploy_rcnn.engine.plan import build_plan
from deploy_rcnn.engine.toolchain import Toolchain
from deploy_rcnn.engine.twin import Twin
from deploy_rcnn.errors import CheckFailed
from deploy_rcnn.files import sha256
from deploy_rcnn.precision.gate import Drop, Gate
from deploy_rcnn.preprocess import ImageSource
from deploy_rcnn.progress import Progress
from deploy_rcnn.runtime.engine_file import Engine, EngineDescription, Shapes
from deploy_rcnn.runtime.onnx_file import description_of
from deploy_rcnn.runtime.onnx_runtime import OnnxBackend
from deploy_rcnn.runtime.pipeline import prepare_for
from deploy_rcnn.runtime.tensorrt import TensorRTBackend
from deploy_rcnn.validate.benchmark import benchmark
from deploy_rcnn.validate.comparison import Comparison
from deploy_rcnn.validate.contenders import Contender
from deploy_rcnn.validate.parity import compare

TIMING_SECONDS = 0.5


@dataclass(frozen=True)
class BuildJob:
    source: Path
    output: Path
    model: onnx.ModelProto  # in the engine's precision
    shapes: Shapes
    toolchain: Toolchain
    images: Sequence[ImageSource] = ()  # to check on; those of the first one's input size are also timed
    gate: Gate | None = None
    checked: bool = True  # if not, it is only timed


@dataclass(frozen=True)
class Candidate:
    """All but the engine is None with no GPU to run it on."""

    engine: Engine
    check: Comparison | None = None
    ap_drop: Drop | None = None
    milliseconds: float | None = None  # of the network, for one call


def build_candidate(job: BuildJob, lowering: str, progress: Progress) -> Candidate:
    """Raises `CheckFailed` for an engine that differs from its ONNX file."""
    toolchain = job.toolchain
    wanted = EngineDescription(
        model=description_of(job.model),
        lowering=lowering,
        library=toolchain.library,
        library_version=toolchain.version,
        gpu=toolchain.gpu,
        onnx=Path(os.path.relpath(job.source.resolve(), job.output.resolve().parent)).as_posix(),
        onnx_sha256=sha256(job.source.read_bytes()),
        for_gpu=toolchain.other_gpu,
        version_compatible=toolchain.version_compatible,
        **vars(job.shapes),
    )
    plan = build_plan(job.model, wanted, toolchain, progress)
    engine = Engine(job.output, plan, replace(wanted, plan_sha256=sha256(plan)))
    if not toolchain.runs_here:
        return Candidate(engine)
    check = _compare(job, engine, progress) if job.checked else None
    if check and check.verdict == "fail":
        raise CheckFailed(f"The {lowering} engine differs from {job.source}, so it was not saved. {check.summary}")
    with TensorRTBackend(engine) as backend:
        ap_drop = job.gate.judge(backend, progress) if job.gate else None
        sizes = [prepare_for(backend, image).input_size for image in job.images]
        alike = [image for image, size in zip(job.images, sizes, strict=True) if size == sizes[0]]
        timing = benchmark(backend, alike, TIMING_SECONDS, progress)
    return Candidate(engine, check, ap_drop, timing.parts["network"].median_ms)


def _compare(job: BuildJob, engine: Engine, progress: Progress) -> Comparison:
    reference = Contender(job.source, lambda stages: OnnxBackend(job.source, "cpu", stages))
    candidate = Contender(
        job.output, lambda stages: Twin(engine, job.model) if stages else TensorRTBackend(engine), cheap_stages=False
    )
    return compare(reference, candidate, job.images, progress=progress)
