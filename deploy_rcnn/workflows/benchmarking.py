"""`bench`."""

import math
import statistics
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from deploy_rcnn.config import MAX_BATCH
from deploy_rcnn.data import find_unlabelled
from deploy_rcnn.data.shapes import write_shapes
from deploy_rcnn.description import Description
from deploy_rcnn.detector import open_backend
from deploy_rcnn.errors import UserError
from deploy_rcnn.files import PathLike
from deploy_rcnn.folders import find_images, spread
from deploy_rcnn.import_hints import NO_HINTS, ImportHints
from deploy_rcnn.model_files import CHECKPOINT, ENGINE, FOREIGN, ModelSource, check_hints, kind_of, path_of
from deploy_rcnn.preprocess import upright_size
from deploy_rcnn.progress import Progress, silent
from deploy_rcnn.validate.benchmark import Timing, benchmark

DRAWN_IMAGES = 8
SIZED_IMAGES = 200


@dataclass(frozen=True)
class Benchmark:
    model: Path
    timing: Timing


def bench(
    *models: ModelSource,
    data: PathLike | None = None,
    batch: int | None = None,
    seconds: float = 3.0,
    device: str | None = None,
    precision: str | None = None,
    hints: ImportHints = NO_HINTS,
    progress: Progress = silent,
) -> list[Benchmark]:
    """Time each model on the same JPEG or other image files.

    Args:
        data: images, of which those of the commonest size are taken. By default, drawings of the first model's.
        batch: images a call. By default 1, or what an engine was built for.
        device: for checkpoints and ONNX files.
        precision: for checkpoints. ONNX files and engines have their own.
    """
    kinds = list(map(kind_of, models))
    check_hints(hints, *models)
    if not (models and 0 < seconds < math.inf and (batch is None or 1 <= batch <= MAX_BATCH)):
        raise UserError(f"bench takes at least one model, --seconds above 0, and a --batch from 1 to {MAX_BATCH}.")
    checkpoints = [kind in (CHECKPOINT, FOREIGN) for kind in kinds]
    images = [] if data is None else _of_one_size(find_unlabelled(Path(data)))
    results = []
    with TemporaryDirectory() as folder:
        for model, kind, is_checkpoint in zip(models, kinds, checkpoints, strict=True):
            path = path_of(model)
            own = precision if is_checkpoint or not any(checkpoints) else None
            with open_backend(model, None if kind == ENGINE else device, hints=hints, precision=own) as backend:
                if kind != ENGINE:
                    backend.batch_size = batch or 1
                elif batch not in (None, backend.batch_size):
                    raise UserError(f"{path} was built for a batch of {backend.batch_size}, not {batch}.")
                images = images or _drawings(Path(folder), backend.description)
                results.append(Benchmark(path, benchmark(backend, images, seconds, progress)))
    return results


def _of_one_size(images: list[Path]) -> list[Path]:
    sizes = {image: upright_size(image) for image in spread(images, SIZED_IMAGES)}
    usual = statistics.mode(sizes.values())
    return [image for image, size in sizes.items() if size == usual]


def _drawings(folder: Path, description: Description) -> list[Path]:
    resize = description.config.resize
    size = resize.fixed or description.usual_size or (resize.short_side, resize.long_side)
    write_shapes(folder, {"drawn": DRAWN_IMAGES}, size)
    return find_images(folder)
