"""`eval`."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from deploy_rcnn import run_files
from deploy_rcnn.data import Dataset, Sample, log_problems, read_dataset
from deploy_rcnn.data.coco_results import Result, as_results
from deploy_rcnn.data.holdout import not_trained_on
from deploy_rcnn.data.splits import SPLIT_WORDS, UNSPLIT
from deploy_rcnn.detections import Detections
from deploy_rcnn.detector import open_backend, warn_of_full_images
from deploy_rcnn.errors import UserError
from deploy_rcnn.files import PathLike, optional_path
from deploy_rcnn.import_hints import NO_HINTS, ImportHints
from deploy_rcnn.model_files import ModelSource, check_hints
from deploy_rcnn.outputs import check_output
from deploy_rcnn.predictions import tables
from deploy_rcnn.progress import Progress, silent
from deploy_rcnn.train.settings import read_settings
from deploy_rcnn.validate.metrics import Metrics, measure

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    split: str
    metrics: Metrics


def evaluate(
    model: ModelSource,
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

    For a model in a run's folder, that default leaves out the images that the run trained on.

    Args:
        coco: a .json file for COCO results, under the data set's own image and category ids.
    """
    check_hints(hints, model)
    if coco:
        check_output(Path(coco), ".json", inputs=[model, data], force=force)
    dataset = read_dataset(Path(data), optional_path(images))
    log_problems(dataset)
    split, samples = _to_score(dataset, split, model)
    if coco and len({sample.image_id for sample in samples}) < len(samples):
        raise UserError(f"Two of these images of {data} have one id, so COCO results would be ambiguous. Give --split.")
    ids = dataset.split_ids.get(split) or dict(zip(dataset.classes, dataset.category_ids, strict=True))

    def rows(sample: Sample, found: Detections) -> list[Result]:
        return as_results(sample.image_id, found, ids)

    with ExitStack() as stack:
        backend = stack.enter_context(open_backend(model, device, hints=hints, precision=precision))
        results = stack.enter_context(tables.json_file(Path(coco), rows)) if coco else None
        metrics = measure(backend, samples, dataset.classes, progress, results)
    warn_of_full_images(metrics.full_images)
    return Evaluation(split, metrics)


def _to_score(dataset: Dataset, asked: str | None, model: ModelSource) -> tuple[str, list[Sample]]:
    run = Path(model).parent if isinstance(model, PathLike) else None
    made_by_run = asked is not None and SPLIT_WORDS.get(asked.lower()) == "val" and "val" not in dataset.splits
    in_run = run and all((run / name).is_file() for name in (run_files.SPLIT, run_files.SETTINGS))
    if not (run and in_run and (asked is None or made_by_run)):
        return dataset.split_to_score(asked)
    name, samples = (UNSPLIT, dataset.samples) if made_by_run else dataset.split_to_score(None)
    candidates = dataset.for_training if name == UNSPLIT else samples
    trained_data = Path(read_settings(run / run_files.SETTINGS).data or dataset.path)
    unseen = not_trained_on(candidates, dataset.path, run / run_files.SPLIT, trained_data)
    if len(unseen) == len(candidates):
        return dataset.split_to_score(asked)
    if not any(len(sample.boxes) for sample in unseen):
        log.warning("The run in %s trained on these images, so their AP says little of new ones.", run)
        return dataset.split_to_score(asked)
    log.info(
        "The run in %s trained on %d of these images, so those are not scored.", run, len(candidates) - len(unseen)
    )
    return "val" if name == UNSPLIT else name, unseen
