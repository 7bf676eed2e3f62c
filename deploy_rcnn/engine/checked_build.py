"""Trying each lowering on this GPU, and saving the fastest engine that agrees with its ONNX file."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from deploy_rcnn.config import Size
from deploy_rcnn.data.shapes import drawn_pictures
from deploy_rcnn.engine.candidate import BuildJob, Candidate, build_candidate
from deploy_rcnn.engine.child_process import run_in_child
from deploy_rcnn.engine.lowering import PLUGIN_FREE, PLUGINS
from deploy_rcnn.engine.plan import BuildFailed
from deploy_rcnn.engine.toolchain import NoTensorRT
from deploy_rcnn.errors import CheckFailed, UserError
from deploy_rcnn.folders import spread
from deploy_rcnn.precision.reduction import Reduction
from deploy_rcnn.preprocess import ImageSource, load_image
from deploy_rcnn.progress import Progress
from deploy_rcnn.runtime.engine_file import write_engine
from deploy_rcnn.runtime.onnx_file import description_of
from deploy_rcnn.validate.comparison import Comparison

log = logging.getLogger(__name__)

CHECK_IMAGES = 16
LEAK = "TensorRT leaks GPU memory each time that an engine with ahead-of-time plugins changes shape"


@dataclass(frozen=True)
class Attempt:
    lowering: str
    precision: str
    milliseconds: float | None = None  # of the network, for one call; None if it failed or there is no GPU
    failure: str | None = None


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
    attempts: tuple[Attempt, ...] = ()


def build_engine(
    job: BuildJob, lowering: str | None, images: Sequence[Path], reduction: Reduction, progress: Progress
) -> Built:
    """With no `lowering`, it tries each that suits. `images` are to check on, and may be none."""
    lowerings = _lowerings(job, lowering)
    if job.toolchain.runs_here:
        job = replace(job, images=_check_images(job, images), gate=reduction.gate if reduction.evidence else None)
    precision = description_of(job.model).precision
    attempts, agreeing, errors = [], [], []
    for each in lowerings:
        try:
            candidate = run_in_child(partial(build_candidate, job, each), progress)
        except NoTensorRT:
            raise
        except (UserError, CheckFailed) as error:  # the lowering's own; a full disk is an OSError
            errors.append(error)
            attempts.append(Attempt(each, precision, failure=str(error)))
        else:
            agreeing.append(_through_gate(candidate, reduction))
            attempts.append(Attempt(each, precision, candidate.milliseconds))
    if not agreeing:
        kind = CheckFailed if any(isinstance(error, CheckFailed) for error in errors) else BuildFailed
        raise kind("\n".join(["No engine was saved.", *(f"{x.lowering}: {x.failure}" for x in attempts)]))
    best = min(agreeing, key=lambda candidate: candidate.milliseconds or 0)
    write_engine(best.engine)
    kept = best.engine.description.lowering
    if precision == "int8" and best.milliseconds:
        attempts += _beside_fp16(job, kept, best.milliseconds, reduction, progress)
    built = Built(job.output, kept, precision=precision, library=str(job.toolchain), **vars(job.shapes))
    return replace(built, check=best.check, attempts=tuple(attempts))


def _lowerings(job: BuildJob, asked: str | None) -> list[str]:
    unsupported = job.toolchain.why_no_plugins
    ranged = bool(job.shapes.min_batch or job.shapes.min_size)
    if asked == PLUGINS and unsupported:
        raise UserError(f"Cannot build with plugins: {unsupported}. Use --lowering plugin-free.")
    if asked == PLUGINS and ranged:
        log.warning("%s. For a long-running service, leave out --lowering or the range.", LEAK)
    if asked:
        return [asked]
    if unsupported or ranged:
        log.info("Building plugin-free: %s.", unsupported or LEAK)
        return [PLUGIN_FREE]
    return [PLUGINS, PLUGIN_FREE]


def _check_images(job: BuildJob, files: Sequence[Path]) -> list[ImageSource]:
    """Each is read here first, so that a damaged one is not taken for a lowering's failure."""
    images: list[ImageSource] = [*(spread(files, CHECK_IMAGES) or drawn_pictures(CHECK_IMAGES))]
    value_range = description_of(job.model).config.resize.value_range
    for image in images:
        load_image(image, value_range)
    # The images may all be of one shape, and every profile has kernels of its own.
    pictures = [load_image(image, value_range) for image in images[:2]]
    return images + [picture.resize(size[::-1]) for size in job.shapes.input_sizes for picture in pictures]


def _through_gate(candidate: Candidate, reduction: Reduction) -> Candidate:
    """A loss of accuracy is the precision's doing and not the lowering's, so its `CheckFailed` ends the build."""
    if candidate.ap_drop is None:
        return candidate
    built = candidate.engine.description
    drop = reduction.confirm(
        f"The {built.lowering} engine", built.model.precision, candidate.ap_drop.points, candidate.ap_drop.margin
    )
    scored = replace(built, model=replace(built.model, ap_drop=drop))
    return replace(candidate, engine=replace(candidate.engine, description=scored))


def _beside_fp16(
    job: BuildJob, lowering: str, int8_milliseconds: float, reduction: Reduction, progress: Progress
) -> list[Attempt]:
    """Converting to and from integers can cost a GPU more than the integers save."""
    if (model := reduction.fp16_alternative) is None:
        return []
    try:
        rival = replace(job, model=model, gate=None, checked=False)
        milliseconds = run_in_child(partial(build_candidate, rival, lowering), progress).milliseconds
    except UserError as error:
        return [Attempt(lowering, "fp16", failure=str(error))]
    if milliseconds and milliseconds < int8_milliseconds:
        log.warning(
            "INT8 is slower than FP16 here, %.2f ms against %.2f. Build from the FP32 file with --precision fp16.",
            int8_milliseconds,
            milliseconds,
        )
    return [Attempt(lowering, "fp16", milliseconds)]
