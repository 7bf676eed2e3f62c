"""`build`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from deploy_rcnn.config import MAX_BATCH, Resize, Size
from deploy_rcnn.data import find_unlabelled
from deploy_rcnn.description import Description
from deploy_rcnn.engine.candidate import BuildJob
from deploy_rcnn.engine.checked_build import Built, build_engine
from deploy_rcnn.engine.lowering import LOWERINGS, PLUGIN_FREE, lower, with_static_inputs
from deploy_rcnn.engine.toolchain import find_toolchain
from deploy_rcnn.errors import UserError
from deploy_rcnn.files import PathLike, write_files
from deploy_rcnn.folders import spread
from deploy_rcnn.model_files import ENGINE, ONNX, kind_of, path_of
from deploy_rcnn.outputs import check_output
from deploy_rcnn.precision.gate import read_evidence
from deploy_rcnn.precision.reduction import Reduction, check_request
from deploy_rcnn.preprocess import upright_size
from deploy_rcnn.progress import Progress, silent
from deploy_rcnn.runtime.engine_file import Shapes
from deploy_rcnn.runtime.onnx_file import describe, read_exported

SIZED_IMAGES = 500  # enough to tell the usual size


def build(
    model: PathLike,
    output: PathLike,
    *,
    size: Size | tuple[Size, Size] | None = None,
    batch: int | tuple[int, int] = 1,
    precision: str | None = None,
    lowering: str | None = None,
    data: PathLike | Sequence[Path] | None = None,
    max_ap_drop: float = 1.0,
    for_gpu: float | None = None,
    version_compatible: bool = False,
    lower_only: bool = False,
    force: bool = False,
    progress: Progress = silent,
) -> Built:
    """Build an engine from an ONNX file, and check it where there is a GPU.

    Args:
        size: the one input size, which images are scaled to fit; or the smallest and the largest of a range, within
            which each image keeps its own. By default the model's own resize rule holds.
        batch: images a call, or the least and the most.
        precision: by default the file's own.
        lowering: "plugins" or "plugin-free". By default each is built, checked and timed, and the fastest is kept.
        data: images like those to come: to choose the input size by, to calibrate and to check on.
        max_ap_drop: in points. Below FP32, an engine that loses more on `data` raises `CheckFailed`.
        for_gpu: the compute capability of another GPU that is to run it, such as 8.9.
        version_compatible: let later releases of the same major version of TensorRT load it.
        lower_only: write the ONNX graph that TensorRT would be given, plugin-free unless `lowering` says otherwise.
    """
    source, output = path_of(model), Path(output)
    if kind_of(model) != ONNX:
        raise UserError(f"{source} is not an ONNX file. `deploy-rcnn export` makes one from a checkpoint.")
    check_output(output, ONNX if lower_only else ENGINE, inputs=[source, data], force=force)
    check_request(precision, max_ap_drop)
    if lowering not in (None, *LOWERINGS):
        raise UserError(f"The lowering is {' or '.join(LOWERINGS)}, not '{lowering}'.")
    if lower_only and (for_gpu or version_compatible):
        raise UserError("--for-gpu and --version-compatible are for an engine, and --lower-only builds none.")
    graph, description = read_exported(source)
    if (fixed := description.config.resize.fixed) and size not in (None, fixed):
        raise UserError(f"{source} takes only {fixed[0]}x{fixed[1]}. For another size, export it again with --size.")
    one_size: Any = size if size and isinstance(size[0], int) else None
    description = replace(description, config=description.config.adjusted(size=one_size))
    describe(graph, description)
    images = find_unlabelled(Path(data)) if isinstance(data, PathLike) else list(data or ())
    shapes = _shapes(description, images, batch, None if one_size else size)  # type: ignore[arg-type]
    toolchain = None if lower_only else find_toolchain().aimed_at(for_gpu, version_compatible)

    precision = precision or description.precision
    evidence = read_evidence(data, description.classes) if data is not None and precision != "fp32" else None
    reduction = Reduction(
        graph, evidence, max_ap_drop, for_tensorrt=True, input_sizes=shapes.accepted_sizes, progress=progress
    )
    graph = reduction.to(precision)
    if toolchain:
        return build_engine(BuildJob(source, output, graph, shapes, toolchain), lowering, images, reduction, progress)
    lowering = lowering or PLUGIN_FREE  # trtexec cannot register plugins that are written in Python
    write_files({output: lower(with_static_inputs(graph, shapes), lowering).SerializeToString()})
    return Built(output, lowering, shapes.batch, shapes.input_sizes, shapes.min_batch, shapes.min_size, precision)


def _shapes(
    description: Description, images: Sequence[Path], batch: int | tuple[int, int], sizes: tuple[Size, Size] | None
) -> Shapes:
    """A wide and an upright size that hold any image as the model resizes it; first, the range or the usual size."""
    least, most = (batch, batch) if isinstance(batch, int) else batch
    if not 1 <= least <= most <= MAX_BATCH:
        raise UserError(f"The batch must be from 1 to {MAX_BATCH}, with the smaller number first, not {batch}.")
    resize = description.config.resize
    min_batch = least if least < most else None
    covering = sorted(resize.covering_sizes)
    if sizes:
        smallest, largest = (Resize(fixed=size).input_size(size) for size in sizes)  # which checks each
        if smallest[0] > largest[0] or smallest[1] > largest[1]:
            raise UserError("A range of sizes goes from the smaller to the larger, on both sides.")
        beyond = [size for size in covering if size[0] > largest[0] or size[1] > largest[1]]
        return Shapes(most, (largest, *beyond), min_batch, smallest if smallest != largest else None)
    some = spread(images, SIZED_IMAGES)
    usual = resize.usual_input_size(map(upright_size, some)) if images else description.usual_size
    tight = [usual] if usual and not resize.fixed else []
    return Shapes(most, tuple(dict.fromkeys(tight + covering)), min_batch)
