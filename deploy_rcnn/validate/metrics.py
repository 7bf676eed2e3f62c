"""COCO average precision."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from deploy_rcnn.data import Sample
from deploy_rcnn.detections import Detections
from deploy_rcnn.errors import UserError
from deploy_rcnn.progress import Progress, silent, tracked
from deploy_rcnn.runtime.backend import Backend
from deploy_rcnn.runtime.pipeline import detect
from deploy_rcnn.validate.threshold import Tally

log = logging.getLogger(__name__)

SIZES = ("small", "medium", "large")  # COCO's: up to 32 x 32 pixels, up to 96 x 96, and beyond


@dataclass(frozen=True)
class Metrics:
    ap: float  # the mean over IoU 0.5 to 0.95
    ap50: float
    ap75: float
    per_class: dict[str, float]  # AP of each class that has labels
    images: int
    full_images: int  # those that reached the model's limit on detections
    by_size: dict[str, float]  # AP of small, medium and large objects, where there are any
    threshold: float  # the score with the best F1, over all classes at IoU 0.5
    precision: float  # from that score up
    recall: float
    curve: list[tuple[float, float]]  # recall and precision, as the threshold falls


def measure(
    backend: Backend,
    samples: Sequence[Sample],
    classes: Sequence[str],
    progress: Progress = silent,
    watch: Callable[[Sample, Detections], None] | None = None,
) -> Metrics:
    """Run a model on labelled images. Its classes are matched to the data's by name."""
    known = backend.description.classes
    if not set(classes) & set(known):
        raise UserError(
            f"The model's classes ({', '.join(known[:5])}) and the data's ({', '.join(classes[:5])}) share no name. "
            "--classes names an imported model's, and with `export` renames any model's."
        )
    if unknown := [name for name in classes if name not in known]:
        log.warning("The model does not know these classes, which score 0: %s.", ", ".join(unknown))
    found = tracked(detect(backend, (sample.image for sample in samples)), len(samples), "Scoring", progress)
    return average_precision(samples, found, classes, max(100, backend.description.config.max_detections), watch)


def average_precision(
    samples: Sequence[Sample],
    results: Iterable[Detections],
    classes: Sequence[str],
    max_detections: int = 100,
    watch: Callable[[Sample, Detections], None] | None = None,
) -> Metrics:
    from faster_coco_eval import COCO, COCOeval_faster

    if all(sample.crowd.all() for sample in samples):
        raise UserError("These images have no labelled box to score against. Choose another --split.")
    # Ids are our own and start at 1, since COCO's matching reads an id of 0 as "no match".
    category_ids = {name: number for number, name in enumerate(classes, start=1)}
    truths, guesses, full, tally = [], [], 0, Tally()
    for image_id, (sample, found) in enumerate(zip(samples, results, strict=True), start=1):
        full += found.full
        tally.add(sample, found, classes)
        if watch:
            watch(sample, found)
        for box, label, crowd, area in zip(_xywh(sample.boxes), sample.labels, sample.crowd, sample.areas, strict=True):
            fields = {"category_id": int(label) + 1, "iscrowd": int(crowd), "area": float(area)}
            truths.append({"image_id": image_id, "bbox": box, **fields})
        for box, score, name in zip(_xywh(found.boxes), found.scores.tolist(), found.names.tolist(), strict=True):
            if name in category_ids:
                fields = {"category_id": category_ids[name], "score": score, "area": box[2] * box[3]}
                guesses.append({"image_id": image_id, "bbox": box, **fields})

    def as_coco(annotations: list[dict]) -> COCO:
        return COCO(
            {
                "images": [{"id": number + 1} for number in range(len(samples))],
                "categories": [{"id": number} for number in category_ids.values()],
                "annotations": [{"id": number, **row} for number, row in enumerate(annotations, start=1)],
            }
        )

    evaluator = COCOeval_faster(as_coco(truths), as_coco(guesses), "bbox", print_function=log.debug)
    evaluator.params.maxDets = [max_detections]
    evaluator.evaluate()
    evaluator.accumulate()
    by_iou = evaluator.eval["precision"][:, :, :, 0, -1].mean(1)  # [IoU threshold, class], -1 with no labels
    labelled = by_iou[0] >= 0
    per_class = {name: float(ap) for name, ap in zip(classes, by_iou.mean(0), strict=True) if ap >= 0}
    means = by_iou[:, labelled].mean(1).tolist()
    sizes = zip(SIZES, np.moveaxis(evaluator.eval["precision"][..., 1:, -1], -1, 0), strict=True)
    by_size = {name: float(table[table >= 0].mean()) for name, table in sizes if (table >= 0).any()}
    return Metrics(
        float(np.mean(means)), means[0], means[5], per_class, len(samples), full, by_size, *tally.best(), tally.curve()
    )


def _xywh(boxes: np.ndarray) -> list[list[float]]:
    return [[x1, y1, x2 - x1, y2 - y1] for x1, y1, x2, y2 in boxes.tolist()]
