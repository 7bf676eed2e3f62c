"""`predict` and `eval`."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from deploy_rcnn.data import log_problems, read_dataset
from deploy_rcnn.detections import Detections
from deploy_rcnn.detector import Detector, open_backend
from deploy_rcnn.drawing import draw as draw_boxes
from deploy_rcnn.drawing import image_bytes
from deploy_rcnn.errors import UserError
from deploy_rcnn.files import PathLike, optional_path, write_files
from deploy_rcnn.import_hints import NO_HINTS, ImportHints
from deploy_rcnn.model_files import check_hints, kind_of
from deploy_rcnn.preprocess import find_images
from deploy_rcnn.progress import Progress, silent, tracked
from deploy_rcnn.validate.metrics import Metrics, measure

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prediction:
    image: Path
    detections: Detections


@dataclass(frozen=True)
class Evaluation:
    split: str
    metrics: Metrics


def predict(
    model: PathLike,
    inputs: PathLike | Sequence[PathLike],
    *,
    threshold: float = 0.5,
    draw: PathLike | None = None,
    device: str | None = None,
    precision: str | None = None,
    hints: ImportHints = NO_HINTS,
    progress: Progress = silent,
) -> list[Prediction]:
    """Find the objects in image files and folders. With `draw`, also write each image with its boxes there."""
    kind_of(Path(model))
    given = [inputs] if isinstance(inputs, PathLike) else inputs
    images = [image for path in given for image in find_images(Path(path))]
    drawings = _drawing_paths(images, Path(draw)) if draw is not None and images else {}
    predictions = []
    with Detector(model, device, threshold, hints, precision) as detector:
        results = tracked(detector.stream(images), len(images), "Detecting", progress)
        for image, found in zip(images, results, strict=True):
            predictions.append(Prediction(image, found))
            if drawings:
                write_files({drawings[image]: image_bytes(draw_boxes(image, found), drawings[image])})
    _report_full(sum(prediction.detections.full for prediction in predictions))
    return predictions


def _drawing_paths(images: list[Path], folder: Path) -> dict[Path, Path]:
    """The images' own names, below their common folder, so that no two drawings share one."""
    absolute = {image: image.parent.resolve() / image.name for image in images}
    common = os.path.commonpath([path.parent for path in absolute.values()])
    drawings = {image: folder / path.relative_to(common) for image, path in absolute.items()}
    if clashes := {path.resolve() for path in drawings.values()} & {*absolute.values(), *map(Path.resolve, images)}:
        raise UserError(f"A drawing would replace the image {min(clashes)}. Draw into another folder.")
    return drawings


def evaluate(
    model: PathLike,
    data: PathLike,
    *,
    split: str | None = None,
    images: PathLike | None = None,
    device: str | None = None,
    precision: str | None = None,
    hints: ImportHints = NO_HINTS,
    progress: Progress = silent,
) -> Evaluation:
    """COCO AP on a split: by default the test split, else validation, else everything."""
    kind_of(Path(model))
    check_hints(hints, Path(model))
    dataset = read_dataset(Path(data), optional_path(images))
    log_problems(dataset)
    split, samples = dataset.split_to_score(split)
    with open_backend(Path(model), device, hints=hints, precision=precision) as backend:
        metrics = measure(backend, samples, dataset.classes, progress)
    _report_full(metrics.full_images)
    return Evaluation(split, metrics)


def _report_full(images: int) -> None:
    if images:
        log.warning(
            "%d of the images reached the model's limit on detections, and may hold more. "
            "`deploy-rcnn export --max-detections` raises it.",
            images,
        )
