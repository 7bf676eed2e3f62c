"""Precision and recall over all classes, at IoU 0.5, and the score threshold that balances them."""

from array import array
from collections.abc import Sequence

import numpy as np

from deploy_rcnn.data import Sample
from deploy_rcnn.detections import Detections
from deploy_rcnn.validate.matching import overlaps

IOU, CURVE_POINTS = 0.5, 50


class Tally:
    def __init__(self) -> None:
        self._scores, self._hits, self._objects = array("f"), array("b"), 0

    def add(self, sample: Sample, found: Detections, classes: Sequence[str]) -> None:
        """As COCO matches: from the best score down, each takes the free object that it overlaps most."""
        found = found[np.argsort(-found.scores, kind="stable")]
        shared, own_areas, true_areas = overlaps(found.boxes.astype(float), sample.boxes)
        iou = shared / np.where(sample.crowd, own_areas, own_areas + true_areas - shared).clip(1e-12)
        iou *= (found.names[:, None] == np.array([classes[label] for label in sample.labels], str)) & (iou >= IOU)
        free, hits = ~sample.crowd, np.zeros(len(found), bool)
        for row in np.flatnonzero(iou.any(1)):
            if (open_ones := iou[row] * free).any():
                hits[row], free[open_ones.argmax()] = True, False
        counted = np.isin(found.names, classes) & (hits | ~iou[:, sample.crowd].any(1))
        self._scores.extend(found.scores[counted])
        self._hits.extend(hits[counted].tolist())
        self._objects += int((~sample.crowd).sum())

    def _sweep(self) -> np.ndarray:
        """[N, 3]: each distinct score, falling, with the precision and the recall from it up."""
        order = np.argsort(-np.array(self._scores), kind="stable")
        scores, hits = np.array(self._scores, float)[order], np.array(self._hits)[order].cumsum()
        rows = np.stack([scores, hits / np.arange(1, len(hits) + 1), hits / self._objects], 1)
        return rows[np.diff(scores, append=-1) < 0]

    def best(self) -> tuple[float, float, float]:
        """The threshold with the highest F1, and its precision and recall."""
        _, precision, recall = (rows := self._sweep()).T
        if not recall.any():
            return 0.5, 0.0, 0.0
        return tuple(rows[(precision * recall / (precision + recall).clip(1e-12)).argmax()].tolist())

    def curve(self) -> list[tuple[float, float]]:
        rows = self._sweep()
        places = np.searchsorted(rows[:, 2], np.linspace(0, rows[:, 2].max(initial=0), min(CURVE_POINTS, len(rows))))
        return [(round(float(rows[i, 2]), 4), round(float(rows[i, 1]), 4)) for i in dict.fromkeys(places)]
