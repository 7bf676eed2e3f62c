"""Pairing two lists of boxes that may be in any order."""

from dataclasses import dataclass, replace

import numpy as np

from deploy_rcnn.detections import Detections

BOX_TOLERANCE = 0.01  # pixels of the network's input
SCORE_TOLERANCE = 1e-4
NEAR = 0.1  # boxes whose edges lie within this share of their size are taken for the same object


def distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[M, N]: the largest difference of a coordinate."""
    table = np.zeros((len(first), len(second)), np.float32)
    for corner in range(4):
        np.maximum(table, np.abs(first[:, None, corner] - second[None, :, corner]), out=table)
    return table


def overlaps(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The area [M, N] that each pair shares, and the boxes' own: [M, 1] and [1, N]."""
    a = first[:, None]
    b = second[None]
    width, height = (np.minimum(a[..., i + 2], b[..., i + 2]) - np.maximum(a[..., i], b[..., i]) for i in (0, 1))
    return width.clip(0) * height.clip(0), (a[..., 2:] - a[..., :2]).prod(-1), (b[..., 2:] - b[..., :2]).prod(-1)


def pair_up(table: np.ndarray, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows and columns, one to one, the smallest allowed entries first."""
    rows, columns = allowed.nonzero()
    pairs: dict[int, int] = {}
    taken = set()
    for entry in table[rows, columns].argsort(kind="stable"):
        if rows[entry] not in pairs and columns[entry] not in taken:
            pairs[rows[entry]] = columns[entry]
            taken.add(columns[entry])
    return np.array(list(pairs), int), np.array(list(pairs.values()), int)


@dataclass(frozen=True)
class Match:
    agreeing: int
    differing: int  # on the side that has more without a partner in tolerance
    box_error: float  # the largest, over the pairs that are near
    score_error: float
    agreeing_errors: tuple[float, float]  # the same two, over the pairs that agree


def match(reference: Detections, candidate: Detections) -> Match:
    table = distances(reference.boxes, candidate.boxes)
    gaps = np.abs(reference.scores[:, None] - candidate.scores)
    reach = np.maximum(NEAR * (reference.boxes[:, 2:] - reference.boxes[:, :2]).max(1), BOX_TOLERANCE)
    near = (reference.labels[:, None] == candidate.labels) & (table <= reach[:, None])
    pairs = pair_up(np.maximum(table / BOX_TOLERANCE, gaps / SCORE_TOLERANCE), near)
    errors = np.stack([table[pairs], gaps[pairs]], 1)
    agreeing = errors[(table[pairs] <= BOX_TOLERANCE) & (gaps[pairs] <= SCORE_TOLERANCE)]
    differing = max(len(reference), len(candidate)) - len(agreeing)
    box_error, score_error = errors.max(0, initial=0).tolist()
    return Match(len(agreeing), differing, box_error, score_error, tuple(agreeing.max(0, initial=0).tolist()))


@dataclass(frozen=True)
class LooseMatch:
    """The arrays have a value for each pair."""

    box_errors: np.ndarray
    sides: np.ndarray  # the longer one of the reference's box
    score_errors: np.ndarray
    clear: np.ndarray  # whether either scores above the floor
    unpaired: int  # above the floor, on the side that has more


def match_loosely(reference: Detections, candidate: Detections, near: float, floor: float) -> LooseMatch:
    """Pair boxes of one class whose edges lie within the share `near` of their size."""
    table = distances(reference.boxes, candidate.boxes)
    sides = (reference.boxes[:, 2:] - reference.boxes[:, :2]).max(1)
    rows, columns = pair_up(table, (reference.labels[:, None] == candidate.labels) & (table <= near * sides[:, None]))
    first, second = reference.scores[rows], candidate.scores[columns]
    alone = np.delete(reference.scores, rows), np.delete(candidate.scores, columns)
    unpaired = max(int((~(side <= floor)).sum()) for side in alone)  # NaN counts
    clear = np.maximum(first, second) > floor
    return LooseMatch(table[rows, columns], sides[rows].clip(1), np.abs(first - second), clear, unpaired)


def in_classes(found: Detections, classes: tuple[str, ...]) -> Detections:
    """A name that both sides have means the same class on both. A class that was renamed keeps its number."""
    if found.classes == classes:
        return found
    numbers = {name: number for number, name in enumerate(classes)}
    mapping = np.array([numbers.get(name, number) for number, name in enumerate(found.classes)], np.int32)
    return replace(found, labels=mapping[found.labels], classes=classes)
