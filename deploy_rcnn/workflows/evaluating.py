"""`eval`."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from deploy_rcnn.data import Sample, log_problems, read_dataset
from deploy_rcnn.data.coco_results import Result, as_results
from deploy_rcnn.detections import Detections
from deploy_rcnn.detector import open_backend, warn_of_full_images
from deploy_rcnn.errors import UserError
from deploy_rcnn.files import PathLike, optional_path
from deploy_rcnn.import_hints import NO_HINTS, ImportHints
from deploy_rcnn.model_files import check_hints
from deploy_rcnn.outputs import check_output
from deploy_rcnn.predictions import tables
from deploy_rcnn.progress import Progress, silent
from deploy_rcnn.validate.metrics import Metrics, measure


@dataclass(frozen=True)
class Evaluation:
    split: str
    metrics: Metrics


def evaluate(
    model: PathLike,
    data: PathLike,
    *,
    split: str | None = None,
    images: PathLike | None = None,
    coco: PathLike | None = None,
    device: str | None = None,
    precision: str | None = None,
    hints: ImportHints = NO_HINTS,
    force: bool = False,
    progress: Progress = silent,
) -> Evaluation:
    """COCO AP on a split: by default the test split, else validation, else everything.

    Args:
        coco: a .json file for COCO results, under the data set's own image and category ids.
    """
    check_hints(hints, Path(model))
    if coco:
        check_output(Path(coco), ".json", inputs=[model, data], force=force)
    dataset = read_dataset(Path(data), optional_path(images))
    log_problems(dataset)
    split, samples = dataset.split_to_score(split)
    if coco and len({sample.image_id for sample in samples}) < len(samples):
        raise UserError(f"Two of these images of {data} have one id, so COCO results would be ambiguous. Give --split.")
    ids = dataset.split_ids.get(split) or dict(zip(dataset.classes, dataset.category_ids, strict=True))

    def rows(sample: Sample, found: Detections) -> list[Result]:
        return as_results(sample.image_id, found, ids)

    with ExitStack() as stack:
        backend = stack.enter_context(open_backend(Path(model), device, hints=hints, precision=precision))
        results = stack.enter_context(tables.json_file(Path(coco), rows)) if coco else None
        metrics = measure(backend, samples, dataset.classes, progress, results)
    warn_of_full_images(metrics.full_images)
    return Evaluation(split, metrics)
