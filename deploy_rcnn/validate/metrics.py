"""COCO's average precision, and the score threshold that balances precision and recall."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np

from deploy_rcnn.data import Sample
from deploy_rcnn.detections import Detections
from deploy_rcnn.errors import UserError
from deploy_rcnn.progress import Progress, silent, tracked
from deploy_rcnn.runtime.backend import Backend
from deploy_rcnn.runtime.pipeline import detect
from deploy_rcnn.validate.coco_matching import AREAS, BITS, IOUS, MATCHED, counted_in, match_image

log = logging.getLogger(__name__)

RECALLS = np.linspace(0, 1, 101)
CURVE_POINTS = 50

Watcher = Callable[[Sample, Detections], None]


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


@dataclass(frozen=True)
class Matches:
    """A model's detections, matched to the labels of `samples`."""

    samples: Sequence[Sample]
    classes: Sequence[str]
    rows: np.ndarray  # `MATCHED`, image after image
    counts: list[int]  # of each image's rows
    full_images: int


def measure(
    backend: Backend,
    samples: Sequence[Sample],
    classes: Sequence[str],
    progress: Progress = silent,
    watch: Watcher | None = None,
) -> Metrics:
    return summarise(run_and_match(backend, samples, classes, progress, watch))


def run_and_match(
    backend: Backend,
    samples: Sequence[Sample],
    classes: Sequence[str],
    progress: Progress = silent,
    watch: Watcher | None = None,
) -> Matches:
    """Run a model on labelled images. Its classes are matched to the data's by name."""
    known = backend.description.classes
    unknown = sorted(set(classes) - set(known))
    if len(unknown) == len(classes):
        raise UserError(
            f"The model's classes ({', '.join(known[:5])}) and the data's ({', '.join(classes[:5])}) share no name. "
            "--classes names an imported model's, and with `export` renames any model's."
        )
    if unknown:
        log.warning("The model does not know these classes, which score 0: %s.", ", ".join(unknown))
    found = tracked(detect(backend, (sample.image for sample in samples)), len(samples), "Scoring", progress)
    return match_all(samples, found, classes, watch)


def average_precision(
    samples: Sequence[Sample], results: Iterable[Detections], classes: Sequence[str], watch: Watcher | None = None
) -> Metrics:
    return summarise(match_all(samples, results, classes, watch))


def match_all(
    samples: Sequence[Sample], results: Iterable[Detections], classes: Sequence[str], watch: Watcher | None = None
) -> Matches:
    """Every detection counts, however many an image has. Each is matched as it comes, and 24 bytes of it are kept."""
    if all(sample.crowd.all() for sample in samples):
        raise UserError("These images have no labelled box to score against. Choose another --split.")
    numbers = {name: number for number, name in enumerate(classes)}

    @cache
    def numbers_of(names: tuple[str, ...]) -> np.ndarray:
        return np.array([numbers.get(name, -1) for name in names])

    kept = bytearray()
    counts = []
    full_images = 0
    for sample, found in zip(samples, results, strict=True):
        if watch:
            watch(sample, found)
        labels = numbers_of(found.classes)[found.labels]
        order = np.argsort(-found.scores, kind="stable")
        order = order[labels[order] >= 0]
        kept += match_image(sample, found.boxes[order].astype(float), found.scores[order], labels[order]).tobytes()
        counts.append(len(order))
        full_images += found.full
    return Matches(samples, classes, np.frombuffer(kept, MATCHED), counts, full_images)


def summarise(matches: Matches) -> Metrics:
    samples, classes = matches.samples, matches.classes
    objects = np.zeros((len(classes), len(AREAS)), int)
    for sample in samples:
        np.add.at(objects, sample.labels, counted_in(sample))
    matched = matches.rows[np.argsort(-matches.rows["score"], kind="stable")]
    table = _table(matched, objects)
    by_iou = np.nanmean(table[:, 0], 0).tolist()
    sweep = _sweep(matched, objects[:, 0].sum())
    threshold, precision, recall = _best_f1(sweep)
    return Metrics(
        ap=float(np.mean(by_iou)),
        ap50=by_iou[0],
        ap75=by_iou[5],
        per_class={name: float(table[i, 0].mean()) for i, name in enumerate(classes) if objects[i, 0]},
        images=len(samples),
        full_images=matches.full_images,
        by_size={name: float(np.nanmean(table[:, i])) for i, name in enumerate(AREAS) if i and objects[:, i].any()},
        threshold=threshold,
        precision=precision,
        recall=recall,
        curve=_curve(sweep),
    )


def resampled_ap(matches: Matches, repeats: np.ndarray) -> np.ndarray:
    """AP [S, IoU threshold] of S samples of the images; `repeats` [S, N] says how often each image is in each."""
    order = np.argsort(-matches.rows["score"], kind="stable")
    rows = matches.rows[order]
    images = np.repeat(np.arange(len(matches.samples)), matches.counts)[order]
    counted = [x.labels[counted_in(x)[:, 0]] for x in matches.samples]
    objects = repeats @ np.array([np.bincount(labels, minlength=len(matches.classes)) for labels in counted])
    tables = (_table(rows.repeat(own[images]), found[:, None]) for own, found in zip(repeats, objects, strict=True))
    return np.array([np.nanmean(table[:, 0], 0) for table in tables])


def _table(matched: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """AP [class, range of areas, IoU threshold], from detections by falling score. It is NaN with nothing to find."""
    table = np.full((*objects.shape, len(IOUS)), np.nan)
    ends = np.bincount(matched["label"], minlength=len(objects)).cumsum()
    for label, rows in enumerate(np.split(matched["label"].argsort(kind="stable"), ends[:-1])):
        hits, ignored = matched["hits"][rows], matched["ignored"][rows]
        for area, iou in product(objects[label].nonzero()[0], range(len(IOUS))):
            bit = BITS[area, iou]
            table[label, area, iou] = _interpolated(hits[ignored & bit == 0] & bit, objects[label, area])
    return table


def _interpolated(hits: np.ndarray, objects: int) -> float:
    """The mean, over `RECALLS`, of the best precision at that recall or beyond."""
    ranks = hits.nonzero()[0] + 1
    found = np.arange(1, len(ranks) + 1)
    best = np.maximum.accumulate((found / ranks)[::-1])[::-1]
    return np.append(best, 0)[np.searchsorted(found / objects, RECALLS)].mean()


def _sweep(matched: np.ndarray, objects: int) -> np.ndarray:
    """[N, 3]: each distinct score, falling, with the precision and the recall from it up, at IoU 0.5."""
    counted = matched["ignored"] & BITS[0, 0] == 0
    scores = matched["score"][counted]
    hits = (matched["hits"][counted] & BITS[0, 0] > 0).cumsum()
    (last,) = (np.diff(scores, append=-1) < 0).nonzero()
    return np.stack([scores[last], hits[last] / (last + 1), hits[last] / objects], 1)


def _best_f1(sweep: np.ndarray) -> list[float]:
    _, precision, recall = sweep.T
    if not recall.any():
        return [0.5, 0.0, 0.0]
    return sweep[(precision * recall / (precision + recall).clip(1e-12)).argmax()].tolist()


def _curve(sweep: np.ndarray) -> list[tuple[float, float]]:
    _, precision, recall = sweep.T
    places = np.searchsorted(recall, np.linspace(0, recall.max(initial=0), min(CURVE_POINTS, len(sweep))))
    return [(round(float(recall[i]), 4), round(float(precision[i]), 4)) for i in np.unique(places)]
