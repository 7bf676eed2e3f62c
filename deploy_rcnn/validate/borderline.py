"""Telling a close call from a fault.

Rounding can put a score on the other side of the threshold, swap two nearly equal scores, or move an IoU across the
limit of NMS, and one such flip can set off others. Rather than guess which differences came about like that, this
checks the whole result: could NMS have given it, from these head outputs, with every number within its tolerance?
"""

import numpy as np

from deploy_rcnn import contract
from deploy_rcnn.config import ModelConfig
from deploy_rcnn.detections import Detections
from deploy_rcnn.runtime.backend import Arrays
from deploy_rcnn.validate.matching import BOX_TOLERANCE, SCORE_TOLERANCE, distances, overlaps
from deploy_rcnn.validate.stages import class_scores
from rcnn_plugins import MAX_LOG_SCALE

IOU_TOLERANCE = 1e-4


def could_follow(
    found: Detections, stages: Arrays, config: ModelConfig, image_size: tuple[int, ...], only_ties: bool = False
) -> bool:
    """Whether `found` is a possible result of the one image whose `stages` are given.

    With `only_ties`, equal scores may come in any order, and the thresholds of score and IoU hold exactly.
    """
    score_slack, iou_slack = (0, 0) if only_ties else (SCORE_TOLERANCE, IOU_TOLERANCE)
    boxes, scores, labels = _candidates(stages, config, image_size, config.score_threshold - score_slack)
    same_class = found.labels[:, None] == labels
    lead = found.scores[:, None] - scores
    itself = same_class & (distances(found.boxes, boxes) <= BOX_TOLERANCE) & (np.abs(lead) <= SCORE_TOLERANCE)
    beats = same_class & (_iou(found.boxes, boxes) >= config.nms_iou - iou_slack) & (lead >= -SCORE_TOLERANCE)
    small = (boxes[:, 2:] - boxes[:, :2]).min(1) < config.min_detection_size + BOX_TOLERANCE
    lowest = found.scores.min(initial=1)
    rows_taken = len(found)
    if config.size_filter_last:
        rows_taken += (small & (scores >= lowest - SCORE_TOLERANCE)).sum()
    cut = lowest + SCORE_TOLERANCE if rows_taken >= config.max_detections else config.score_threshold + score_slack
    may_miss = (scores <= cut) | small
    clash = (found.labels[:, None] == found.labels) & (_iou(found.boxes, found.boxes) > config.nms_iou + iou_slack)
    return bool(
        len(found) <= config.max_detections
        and itself.any(1).all()  # nothing is made up
        and ((itself | beats).any(0) | may_miss).all()  # nothing is missing without cause
        and not np.triu(clash, 1).any()  # nothing escaped suppression
    )


def _candidates(
    stages: Arrays, config: ModelConfig, image_size: tuple[int, ...], lowest: float
) -> tuple[np.ndarray, ...]:
    """Boxes, scores and labels before the final NMS. They are worked out here anew, to depend on neither side."""
    count = stages[contract.PROPOSAL_COUNT].item()
    scores = class_scores(stages[contract.CLASS_LOGITS][0, :count].astype(float))
    rows, labels = (scores > lowest).nonzero()
    proposals = stages[contract.PROPOSALS][0, rows]
    deltas = stages[contract.BOX_DELTAS][0, rows, labels]
    deltas = deltas / config.delta_weights
    size = proposals[:, 2:] - proposals[:, :2]
    centre = proposals[:, :2] + size * (0.5 + deltas[:, :2])
    half = size * np.exp(deltas[:, 2:].clip(-MAX_LOG_SCALE if config.limit_shrinking else None, MAX_LOG_SCALE)) / 2
    return np.hstack([centre - half, centre + half]).clip(0, image_size[::-1] * 2), scores[rows, labels], labels


def _iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    shared, first_areas, second_areas = overlaps(first, second)
    return shared / (first_areas + second_areas - shared).clip(1e-12)
