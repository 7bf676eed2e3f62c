"""COCO's matching of one image's detections to its objects.

COCO matches 40 times: for four ranges of object size, at each of ten IoU thresholds. Here each of those is one bit of
an integer, so a single pass over the overlapping pairs does them all.
"""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from deploy_rcnn.data import Sample
from deploy_rcnn.validate.matching import overlaps

IOUS = np.linspace(0.5, 0.95, 10)
AREAS = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}
BITS = 1 << np.arange(len(AREAS) * len(IOUS)).reshape(len(AREAS), len(IOUS))
PAIRS_AT_ONCE = 2**18

MATCHED = np.dtype([("score", "f4"), ("label", "i4"), ("hits", "i8"), ("ignored", "i8")])
"""A detection, with the `BITS` in which it found an object, and those in which it counts neither way."""


def in_ranges(areas: np.ndarray) -> NDArray[np.bool_]:
    """[N, 4]: whether each area is within each of `AREAS`."""
    lowest, highest = np.transpose(list(AREAS.values()))
    return (lowest <= areas[:, None]) & (areas[:, None] <= highest)


def counted_in(sample: Sample) -> NDArray[np.bool_]:
    """[N, 4]: the ranges in which each object is there to be found."""
    return in_ranges(sample.areas) & ~sample.crowd[:, None]


def match_image(sample: Sample, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A `MATCHED` row for each detection, which come best first.

    Each takes the free object that it overlaps most. Failing that, a crowd or an object of another size excuses it.
    """
    matched = np.zeros(len(scores), MATCHED)
    matched["score"], matched["label"] = scores, labels
    matched["ignored"] = ~in_ranges((boxes[:, 2:] - boxes[:, :2]).prod(1)) @ BITS.sum(1)
    counts = (counted_in(sample) @ BITS.sum(1)).tolist()
    taken = [0] * len(counts)

    for row, group in groupby(_overlapping(sample, boxes, labels), itemgetter(0)):
        pairs = list(group)
        hits = excused = 0
        for _, column, reached in pairs:
            won = reached & counts[column] & ~(taken[column] | hits)
            hits |= won
            taken[column] |= won
        for _, column, reached in pairs:
            won = reached & ~(counts[column] | taken[column] | hits | excused)
            excused |= won
            if not sample.crowd[column]:
                taken[column] |= won
        matched["hits"][row] = hits
        matched["ignored"][row] = (matched["ignored"][row] | excused) & ~hits
    return matched


def _overlapping(sample: Sample, boxes: np.ndarray, labels: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """A detection, an object of its class, and the `BITS` that their IoU reaches: by detection, then by falling IoU."""
    step = max(1, PAIRS_AT_ONCE // max(1, len(sample.boxes)))
    for start in range(0, len(boxes), step):
        shared, own_areas, true_areas = overlaps(boxes[start : start + step], sample.boxes)
        table = shared / np.where(sample.crowd, own_areas, own_areas + true_areas - shared).clip(1e-12)
        rows, columns = ((table >= IOUS[0]) & (labels[start : start + step, None] == sample.labels)).nonzero()
        ious = table[rows, columns]
        reached = (ious[:, None] >= IOUS) @ BITS.sum(0)
        order = np.lexsort([-columns, -ious, rows])  # of two equal overlaps, COCO takes the later object
        yield from np.stack([start + rows, columns, reached], 1)[order].tolist()
