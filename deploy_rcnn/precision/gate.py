"""Scoring a faster model against FP32, on the user's images."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from deploy_rcnn.data import NoAnnotations, Sample, read_dataset
from deploy_rcnn.errors import UserError
from deploy_rcnn.files import PathLike
from deploy_rcnn.folders import IMAGE_SUFFIXES, find_images, spread
from deploy_rcnn.preprocess import upright_size
from deploy_rcnn.progress import Progress, tracked
from deploy_rcnn.runtime.backend import Backend
from deploy_rcnn.runtime.pipeline import detect
from deploy_rcnn.validate.metrics import measure

log = logging.getLogger(__name__)

CALIBRATION_IMAGES = 32
SCORED_IMAGES = 300
CONFIDENT = 0.5  # with no labels, what FP32 finds from this score stands in for them


@dataclass(frozen=True)
class Evidence:
    calibration: list[Path]
    scored: list[Path]
    samples: list[Sample] = field(default_factory=list)  # the scored images' labels, if they have any
    classes: tuple[str, ...] = ()

    def part(self, rows: slice) -> "Evidence":
        return replace(self, scored=self.scored[rows], samples=self.samples[rows])

    def capped(self) -> "Evidence":
        return replace(self, scored=spread(self.scored, SCORED_IMAGES), samples=spread(self.samples, SCORED_IMAGES))


def read_evidence(data: PathLike | Sequence[Path], classes: Sequence[str], images: Path | None = None) -> Evidence:
    """Calibrate on the training split; score on validation, else on test, else on what there is."""
    return _parts(data, classes, images)[0].capped()


def read_two_parts(data: Path, classes: Sequence[str], images: Path | None = None) -> tuple[Evidence, Evidence]:
    """Images to choose by, and others to confirm on: the validation and the test split, or else two halves of one."""
    first, *others = _parts(data, classes, images)
    if len(first.scored) < 2:
        raise UserError(f"{data} needs at least two images: some to choose by, and others to confirm on.")
    first, second = (first, others[0]) if others else (first.part(np.s_[::2]), first.part(np.s_[1::2]))
    return first.capped(), second.capped()


def _parts(data: PathLike | Sequence[Path], classes: Sequence[str], images: Path | None) -> list[Evidence]:
    dataset = None
    if isinstance(data, PathLike) and Path(data).suffix.lower() not in IMAGE_SUFFIXES:
        with suppress(NoAnnotations):
            dataset = read_dataset(Path(data), images)
    if dataset is None:
        files = find_images(Path(data)) if isinstance(data, PathLike) else list(data)
        if not files:
            raise UserError("The list of images is empty.")
        return [Evidence(spread(files, CALIBRATION_IMAGES), files)]
    labelled = {name: own for name, own in dataset.splits.items() if not all(x.crowd.all() for x in own)}
    held_out = [labelled[name] for name in ("val", "test") if name in labelled] or list(labelled.values())[:1]
    calibration = [sample.image for sample in spread(dataset.splits.get("train", held_out[0]), CALIBRATION_IMAGES)]
    if not (known := bool(set(classes) & set(dataset.classes))):
        log.info("The model and %s share no class name, so the labels are not used.", data)
    return [Evidence(calibration, [x.image for x in own], own if known else [], dataset.classes) for own in held_out]


@dataclass(frozen=True)
class Gate:
    samples: list[Sample]
    classes: tuple[str, ...]
    labelled: bool
    reference_ap: float = 100.0  # in points, like all here

    @classmethod
    def open(cls, reference: Backend, evidence: Evidence, progress: Progress) -> "Gate":
        if evidence.samples:
            gate = cls(evidence.samples, evidence.classes, labelled=True)
            gate = replace(gate, reference_ap=gate.ap(reference, progress))
        else:
            gate = cls(_own_labels(reference, evidence.scored, progress), reference.description.classes, labelled=False)
        if gate.reference_ap < 1 or not any(len(sample.boxes) for sample in gate.samples):
            raise UserError(
                "The model finds nothing in --data, so no loss of accuracy could show. Give images with objects."
            )
        return gate

    def ap(self, backend: Backend, progress: Progress) -> float:
        """Against a model's own boxes it is AP50: the stricter IoUs would count shifts far finer than any label."""
        metrics = measure(backend, self.samples, self.classes, progress)
        return 100 * (metrics.ap if self.labelled else metrics.ap50)

    def drop(self, backend: Backend, progress: Progress) -> float:
        return self.reference_ap - self.ap(backend, progress)

    def __str__(self) -> str:
        basis = f"from AP {self.reference_ap:.1f}" if self.labelled else "against FP32's own detections"
        return f"{basis} on {len(self.samples)} images"


def _own_labels(reference: Backend, images: list[Path], progress: Progress) -> list[Sample]:
    samples = []
    results = tracked(detect(reference, images), len(images), "Scoring", progress)
    for image, everything in zip(images, results, strict=True):
        found = everything.from_score(CONFIDENT)
        boxes = found.boxes.astype(float)
        crowd = np.zeros(len(found), bool)
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
        samples.append(Sample(image, upright_size(image), boxes, found.labels.astype(np.int64), crowd, areas))
    return samples
