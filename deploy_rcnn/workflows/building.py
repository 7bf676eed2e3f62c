"""`build`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from deploy_rcnn.config import MAX_BATCH, Size
from deploy_rcnn.data import find_unlabelled
from deploy_rcnn.description import METADATA_KEY, Description
from deploy_rcnn.engine.checked_build import BuildJob, Built, build_engine
from deploy_rcnn.engine.lowering import LOWERINGS, PLUGIN_FREE, lower, with_static_inputs
from deploy_rcnn.engine.toolchain import find_toolchain
from deploy_rcnn.errors import UserError
from deploy_rcnn.files import PathLike, check_output, write_files
from deploy_rcnn.model_files import ENGINE, ONNX, kind_of
from deploy_rcnn.preprocess import spread, upright_size
from deploy_rcnn.progress import Progress, silent
from deploy_rcnn.runtime.onnx_file import is_lowered, read_onnx

SIZED_IMAGES = 500  # enough to tell the usual size


def build(
    model: PathLike,
    output: PathLike,
    *,
    size: Size | None = None,
    batch: int = 1,
    lowering: str | None = None,
    data: PathLike | Sequence[Path] | None = None,
    lower_only: bool = False,
    progress: Progress = silent,
) -> Built:
    """Build an engine from an ONNX file, and check it where there is a GPU.

    Args:
        size: the one input size, which images are scaled to fit. By default the model's own resize rule holds.
        lowering: "plugins" or "plugin-free". By default, plugins where they work.
        data: images like those to come, to choose the input size by and to check on.
        lower_only: write the ONNX graph that TensorRT would be given, plugin-free unless `lowering` says otherwise.
    """
    source, output = Path(model), Path(output)
    if kind_of(source) != ONNX:
        raise UserError(f"{source} is not an ONNX file. `deploy-rcnn export` makes one from a checkpoint.")
    check_output(output, ONNX if lower_only else ENGINE)
    if output.resolve() == source.resolve():
        raise UserError(f"The lowered graph would replace {source}. Give it another name.")
    if lowering not in (None, *LOWERINGS):
        raise UserError(f"The lowering is {' or '.join(LOWERINGS)}, not '{lowering}'.")
    if not 1 <= batch <= MAX_BATCH:
        raise UserError(f"The batch must be from 1 to {MAX_BATCH}, not {batch}.")
    graph, description = read_onnx(source)
    if is_lowered(graph):
        raise UserError(f"{source} is already lowered. Give the file that `deploy-rcnn export` wrote.")
    if (fixed := description.config.resize.fixed) and size not in (None, fixed):
        raise UserError(f"{source} takes only {fixed[0]}x{fixed[1]}. For another size, export it again with --size.")
    description = replace(description, config=description.config.adjusted(size=size))
    images = find_unlabelled(Path(data)) if isinstance(data, PathLike) else list(data or ())
    sizes = input_sizes(description, images)

    if not lower_only:
        job = BuildJob(source, output, graph, description, batch, sizes, images)
        return build_engine(job, find_toolchain(), lowering, progress)
    lowering = lowering or PLUGIN_FREE  # trtexec cannot register plugins that are written in Python
    lowered = lower(with_static_inputs(graph, batch, sizes), lowering)
    next(entry for entry in lowered.metadata_props if entry.key == METADATA_KEY).value = description.to_json()
    write_files({output: lowered.SerializeToString()})
    return Built(output, lowering, batch, sizes)


def input_sizes(description: Description, images: Sequence[Path]) -> tuple[Size, ...]:
    """A wide and an upright size that hold any image as the model resizes it; and first, a tight one for the usual."""
    resize = description.config.resize
    some = spread(images, SIZED_IMAGES)
    usual = resize.usual_input_size(map(upright_size, some)) if images else description.usual_size
    return tuple(dict.fromkeys([*([usual] if usual and not resize.fixed else []), *sorted(resize.covering_sizes)]))
