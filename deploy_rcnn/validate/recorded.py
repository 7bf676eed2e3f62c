"""Parity against the COCO results that the original framework wrote.

Here each side has decoded, resized and batched the images in its own way, and often on other hardware, so single
detections can differ by far more than rounding. A wrong import moves all of them. So the test is of the median.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deploy_rcnn.data import Dataset, Sample
from deploy_rcnn.data.coco_results import Result
from deploy_rcnn.description import Description
from deploy_rcnn.detections import Detections
from deploy_rcnn.errors import UserError
from deploy_rcnn.progress import Progress, tracked
from deploy_rcnn.runtime.pipeline import detect
from deploy_rcnn.validate.comparison import Comparison
from deploy_rcnn.validate.contenders import Contender
from deploy_rcnn.validate.matching import NEAR, match_loosely

MEDIAN_BOX_TOLERANCE = 0.25  # pixels of the network's input
MEDIAN_SCORE_TOLERANCE = 0.005
UNPAIRED_SHARE = 0.1
SCORE_MARGIN = 0.05  # this near the lowest score that both report, a detection needs no partner


@dataclass
class RecordedComparison(Comparison):
    """`agreeing` detections have a partner, and the errors are their medians."""

    @property
    def summary(self) -> str:
        if self.verdict == "inconclusive":
            return super().summary
        return (
            f"{self.agreeing} of {self.agreeing + self.differing} detections on {self.images} images have a partner "
            f"({1 - UNPAIRED_SHARE:.0%} must). The median errors are {self.box_error:.2g} px and "
            f"{self.score_error:.2g} in score ({MEDIAN_BOX_TOLERANCE} and {MEDIAN_SCORE_TOLERANCE} are allowed)."
        )


def compare_recorded(
    path: Path, recorded: Mapping[Sample, Sequence[Result]], dataset: Dataset, candidate: Contender, progress: Progress
) -> Comparison:
    result = RecordedComparison(path, candidate.path, images=len(recorded))
    lowest = min((row.score for rows in recorded.values() for row in rows), default=0)
    box_errors, score_errors = [], []
    with closing(candidate):
        backend = candidate.backend()
        config = backend.description.config
        labels = _labels(dataset, backend.description)
        if unknown := {row.category_id for rows in recorded.values() for row in rows} - set(labels):
            raise UserError(f"{path} has the category id {min(unknown)}, which is no class of {candidate.path}.")
        results = tracked(detect(backend, (sample.image for sample in recorded)), len(recorded), "Comparing", progress)
        for (sample, rows), found in zip(recorded.items(), results, strict=True):
            boxes = np.array([row.bbox for row in rows])
            scores = np.array([row.score for row in rows])
            boxes[:, 2:] += boxes[:, :2]
            theirs = Detections(boxes, scores, np.array([labels[row.category_id] for row in rows]), found.classes)
            floor = SCORE_MARGIN + max(lowest, found.scores[-1] if found.full else config.score_threshold)
            paired = match_loosely(theirs, found, NEAR, floor)
            box_errors += list(paired.box_errors * config.resize.resized(sample.size)[0] / sample.size[0])
            score_errors += list(paired.score_errors)
            result.differing += paired.unpaired

    result.agreeing = len(box_errors)
    if result.agreeing:
        result.box_error = float(np.median(box_errors))
        result.score_error = float(np.median(score_errors))
    if total := result.agreeing + result.differing:
        close = result.box_error <= MEDIAN_BOX_TOLERANCE and result.score_error <= MEDIAN_SCORE_TOLERANCE
        result.verdict = "pass" if close and result.differing <= UNPAIRED_SHARE * total else "fail"
    return result


def _labels(dataset: Dataset, model: Description) -> dict[int, int]:
    """The model's class for each category id: by name; else by order, as the frameworks number them; else by id."""
    if set(dataset.classes) <= set(model.classes):
        named = {
            number: model.classes.index(name)
            for number, name in zip(dataset.category_ids, dataset.classes, strict=True)
        }
        return {number: label for label, number in enumerate(model.category_ids)} | named
    numbers = dataset.category_ids if len(dataset.classes) == len(model.classes) else model.category_ids
    return {number: label for label, number in enumerate(numbers)}
