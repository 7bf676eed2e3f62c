"""Scoring a faster model against FP32, on the user's images."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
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
from deploy_rcnn.validate.metrics import Matches, resampled_ap, run_and_match

log = logging.getLogger(__name__)

CALIBRATION_IMAGES = 32
SCORED_IMAGES = 300
CONFIDENT = 0.5  # with no labels, what FP32 finds from this score stands in for them
LEAST_AP = 1.0  # in points, like all here
RESAMPLES = 200
LEAST_TO_RESAMPLE = 5  # images with objects


class CannotScore(UserError):
    """No loss of accuracy could show on these images."""


@dataclass(frozen=True)
class Evidence:
    calibration: list[Path]
    scored: list[Path]
    samples: list[Sample] = field(default_factory=list)  # the scored images' labels, if they have any
    classes: tuple[str, ...] = ()
    choosing: "Evidence | None" = None  # other images to make choices by, if there are any

    def part(self, rows: Sequence[int]) -> "Evidence":
        """At most `SCORED_IMAGES` of these rows."""
        rows = spread(sorted(rows), SCORED_IMAGES)
        samples = [self.samples[row] for row in rows] if self.samples else []
        return replace(self, scored=[self.scored[row] for row in rows], samples=samples)


def read_evidence(data: PathLike | Sequence[Path], classes: Sequence[str], images: Path | None = None) -> Evidence:
    """Images for the verdict, with others to calibrate on and to choose by. Only a single image serves for all."""
    training, parts = _read_parts(data, classes, images)
    if len(parts) > 1:
        judging, choosing = (part.part(range(len(part.scored))) for part in parts[:2])
    elif len((whole := parts[0]).scored) > 1:
        empty = [bool(sample.crowd.all()) for sample in whole.samples] or [False] * len(whole.scored)
        rows = np.argsort(empty, kind="stable").tolist()  # so that each half gets its share of those with objects
        judging, choosing = whole.part(rows[::2]), whole.part(rows[1::2])
    else:
        return replace(whole, calibration=spread(training, CALIBRATION_IMAGES) or whole.scored)
    judged = set(judging.scored)
    unjudged = [image for image in training if image not in judged]
    calibration = spread(unjudged or choosing.scored, CALIBRATION_IMAGES)
    return replace(judging, calibration=calibration, choosing=replace(choosing, calibration=calibration))


def read_two_parts(data: Path, classes: Sequence[str], images: Path | None = None) -> tuple[Evidence, Evidence]:
    """Images to choose by, and others to confirm on."""
    evidence = read_evidence(data, classes, images)
    if not evidence.choosing:
        raise UserError(f"{data} needs at least two images: some to choose by, and others to confirm on.")
    return evidence.choosing, evidence


def _read_parts(
    data: PathLike | Sequence[Path], classes: Sequence[str], images: Path | None
) -> tuple[list[Path], list[Evidence]]:
    """The training images; and each split that has objects, from the one that is best to judge on."""
    dataset = None
    if isinstance(data, PathLike) and Path(data).suffix.lower() not in IMAGE_SUFFIXES:
        with suppress(NoAnnotations):
            dataset = read_dataset(Path(data), images)
    if dataset is None:
        files = find_images(Path(data)) if isinstance(data, PathLike) else list(dict.fromkeys(data))
        if not files:
            raise UserError("The list of images is empty.")
        return [], [Evidence([], files)]
    if not (known := bool(set(classes) & set(dataset.classes))):
        log.info("The model and %s share no class name, so the labels are not used.", data)
    names = sorted(dataset.splits, key=lambda name: (name != "test", name != "val", name == "train"))
    splits = [own for own in map(dataset.splits.__getitem__, names) if not all(x.crowd.all() for x in own)]
    if not splits:
        log.info("%s has no labelled box to score against, so its labels are not used.", data)
        return [], [Evidence([], [sample.image for sample in dataset.samples])]
    training = [sample.image for sample in dataset.splits.get("train", ())]
    return training, [Evidence([], [x.image for x in own], own if known else [], dataset.classes) for own in splits]


@dataclass(frozen=True)
class Drop:
    points: float
    margin: float | None  # half of its 95% confidence interval; None where the images are too few to tell


def interval(points: float, margin: float | None) -> str:
    if margin is None:
        return "too few images for a confidence interval"
    return f"95% confidence interval {points - margin:.2f} to {points + margin:.2f}"


@dataclass(frozen=True)
class Gate:
    samples: list[Sample]
    classes: tuple[str, ...]
    reference: Matches | None = None  # None where the reference's own detections are the labels

    @classmethod
    def open(cls, reference: Backend, evidence: Evidence, progress: Progress) -> "Gate":
        if not evidence.samples:
            return cls(_own_labels(reference, evidence.scored, progress), reference.description.classes)
        where = f"{len(evidence.samples)} images of --data"
        if all(sample.crowd.all() for sample in evidence.samples):
            raise CannotScore(f"There is no labelled box in {where}. Give images with objects.")
        matches = run_and_match(reference, evidence.samples, evidence.classes, progress)
        gate = cls(evidence.samples, evidence.classes, matches)
        if gate.reference_ap < LEAST_AP:
            raise CannotScore(
                f"As it is, the model scores only {gate.reference_ap:.2f} of 100 points of AP, with "
                f"{len(matches.rows)} detections on {where}, so no loss of accuracy could show. "
                "Train it for longer, or check that these labels are of the classes that it learnt."
            )
        return gate

    @cached_property
    def reference_ap(self) -> float:
        return float(self._ap(self.reference, np.ones((1, len(self.samples)), int))[0])

    def drop(self, backend: Backend, progress: Progress) -> float:
        return self._drop(run_and_match(backend, self.samples, self.classes, progress))

    def judge(self, backend: Backend, progress: Progress) -> Drop:
        """The drop, and its margin from a paired bootstrap: both sides are scored on the same draws of the images."""
        matches = run_and_match(backend, self.samples, self.classes, progress)
        count = len(self.samples)
        has_objects = np.array([not sample.crowd.all() for sample in self.samples])
        if has_objects.sum() < LEAST_TO_RESAMPLE:
            return Drop(self._drop(matches), None)
        repeats = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
        repeats = repeats[repeats @ has_objects > 0]
        drops = self._ap(self.reference, repeats) - self._ap(matches, repeats)
        return Drop(self._drop(matches), 1.96 * float(drops.std(ddof=1)))

    def _drop(self, matches: Matches) -> float:
        return self.reference_ap - float(self._ap(matches, np.ones((1, len(self.samples)), int))[0])

    def _ap(self, matches: Matches | None, repeats: np.ndarray) -> np.ndarray:
        """Against a model's own boxes it is AP50: the stricter IoUs would count shifts far finer than any label."""
        if matches is None:
            return np.full(len(repeats), 100.0)
        by_iou = 100 * resampled_ap(matches, repeats)
        return by_iou.mean(1) if self.reference else by_iou[:, 0]

    def __str__(self) -> str:
        basis = f"from AP {self.reference_ap:.1f}" if self.reference else "against FP32's own detections"
        return f"{basis} on {len(self.samples)} images"


def _own_labels(reference: Backend, images: list[Path], progress: Progress) -> list[Sample]:
    samples = []
    best = 0.0
    results = tracked(detect(reference, images), len(images), "Scoring", progress)
    for image, everything in zip(images, results, strict=True):
        best = max(best, float(everything.scores.max(initial=0)))
        found = everything.from_score(CONFIDENT)
        boxes = found.boxes.astype(float)
        crowd = np.zeros(len(found), bool)
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
        samples.append(Sample(image, upright_size(image), boxes, found.labels.astype(np.int64), crowd, areas))
    where = f"{len(images)} images of --data"
    if not best:
        raise CannotScore(f"The model finds nothing in {where}, so no loss could show. Give images with objects.")
    if not any(len(sample.boxes) for sample in samples):
        raise CannotScore(
            f"The model's best score in {where} is {best:.2f}, and with no labels only its detections from {CONFIDENT} "
            "stand in for them. Give labelled images or clearer objects, or train it for longer."
        )
    return samples
