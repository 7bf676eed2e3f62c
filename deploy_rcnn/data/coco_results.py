"""A COCO results file: a flat list of detections."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from deploy_rcnn.data.dataset import Dataset, Sample
from deploy_rcnn.data.documents import read_json
from deploy_rcnn.detections import Detections
from deploy_rcnn.errors import UserError, require_file


@dataclass(frozen=True)
class Result:
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    score: float


def read_results(path: Path, dataset: Dataset) -> dict[Sample, list[Result]]:
    """The results of each image that the file mentions. `dataset` tells which image an id means."""
    require_file(path)
    try:
        results = msgspec.convert(read_json(path), list[Result], strict=False)
    except (ValueError, UserError) as error:
        raise UserError(f"{path} is not a COCO results file, which is a list of detections: {error}.") from error
    by_id: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        if not math.isfinite(result.score + sum(result.bbox)):
            raise UserError(f"{path} has a box or a score that is not finite, for the image {result.image_id}.")
        by_id[str(result.image_id)].append(result)
    splits = {name: {str(sample.image_id): sample for sample in samples} for name, samples in dataset.splits.items()}
    fitting = {name: samples for name, samples in splits.items() if set(by_id) <= set(samples)}
    if not fitting:
        raise UserError(
            f"No split of {dataset.path} has every image id of {path}. Give --data the COCO file that it is for."
        )
    if len(fitting) > 1 and by_id:
        raise UserError(f"The image ids of {path} fit the splits {' and '.join(fitting)}. Give --data one COCO file.")
    samples = next(iter(fitting.values()))
    return {samples[image_id]: rows for image_id, rows in by_id.items()}


def as_results(image_id: int | str, found: Detections, category_ids: Mapping[str, int]) -> list[Result]:
    """A class that has no id is left out."""
    rows = zip(found.boxes.tolist(), found.scores.tolist(), found.labels.tolist(), strict=True)
    return [
        Result(image_id, category_ids[found.classes[label]], (x1, y1, x2 - x1, y2 - y1), score)
        for (x1, y1, x2, y2), score, label in rows
        if found.classes[label] in category_ids
    ]
