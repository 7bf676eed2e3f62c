"""Pairing two lists of boxes that may be in any order."""

from dataclasses import dataclass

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


def match(reference: Detections, candidate: Detections) -> Match:
    table = distances(reference.boxes, candidate.boxes)
    gaps = np.abs(reference.scores[:, None] - candidate.scores)
    reach = np.maximum(NEAR * (reference.boxes[:, 2:] - reference.boxes[:, :2]).max(1), BOX_TOLERANCE)
    near = (reference.labels[:, None] == candidate.labels) & (table <= reach[:, None])
    pairs = pair_up(np.maximum(table / BOX_TOLERANCE, gaps / SCORE_TOLERANCE), near)
    agreeing = int(((table[pairs] <= BOX_TOLERANCE) & (gaps[pairs] <= SCORE_TOLERANCE)).sum())
    differing = max(len(reference), len(candidate)) - agreeing
    return Match(agreeing, differing, float(table[pairs].max(initial=0)), float(gaps[pairs].max(initial=0)))
