"""Parity as one HTML page that needs no other file, and runs no script."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import jinja2
from PIL import Image

from deploy_rcnn.data import Dataset
from deploy_rcnn.detections import Detections
from deploy_rcnn.drawing import data_url
from deploy_rcnn.validate.comparison import Comparison
from deploy_rcnn.validate.metrics import average_precision
from deploy_rcnn.validate.parity import Outcome

WORST_IMAGES = 6
THUMBNAIL_SIDE = 640
BOXES_SHOWN = 100
DECADES = 8  # that the plot of errors spans, up to 10


class Findings:
    """Watches a comparison. It keeps the few worst images, and with labels each side's detections."""

    def __init__(self, dataset: Dataset | None) -> None:
        self._dataset = dataset
        self._worst: list[Outcome] = []
        self._labelled = {str(x.image): x for x in dataset.split_to_score(None)[1]} if dataset else {}
        self._found: dict[str, list[Detections]] = {}

    def __call__(self, outcome: Outcome) -> None:
        self._worst = sorted([*self._worst, outcome], key=lambda x: (-x.differing, -x.error))[:WORST_IMAGES]
        if outcome.case.name in self._labelled:
            sides = (outcome.reference, outcome.candidate)
            back = outcome.case.image.to_original
            self._found[outcome.case.name] = [replace(found, boxes=back(found.boxes)) for found in sides]

    def pictures(self) -> list[tuple[Outcome, str]]:
        return [(x, data_url(Image.fromarray(x.case.image.pixels), THUMBNAIL_SIDE)) for x in self._worst]

    def scores(self) -> list[float]:
        """The AP of the reference and of the candidate, if there are labels."""
        samples = [self._labelled[name] for name in self._found]
        if self._dataset is None or all(sample.crowd.all() for sample in samples):
            return []
        sides = zip(*self._found.values(), strict=True)
        return [average_precision(samples, side, self._dataset.classes).ap for side in sides]


def _position(error: float) -> float:
    """In per cent of the plot's logarithmic axis."""
    return round(100 * min(1, max(0, (math.log10(max(error, 1e-30)) - 1) / DECADES + 1)), 1)


def _boxes(found: Detections) -> list[tuple[list[float], str]]:
    shown = found[:BOXES_SHOWN]
    names = [found.classes[label] if label < len(found.classes) else str(label) for label in shown.labels]
    rows = zip(shown.boxes.astype(float).round(1).tolist(), names, shown.scores, strict=True)
    return [(box, f"{name} {score:.3f}") for box, name, score in rows]


def render(verdict: str, results: Sequence[tuple[Comparison, Findings]], machine: Mapping[str, str]) -> bytes:
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    page = environment.get_template("report.html").render(
        verdict=verdict, results=results, machine=machine, position=_position, boxes=_boxes, decades=DECADES
    )
    return page.encode(errors="replace")
