import numpy as np
import pytest
import torch
import torchvision

from deploy_rcnn.contract import BATCHED_NMS
from deploy_rcnn.graph.nms import CHUNK, CHUNK_ROUNDS, GROUP_ROUNDS
from tests.support.op_backends import random_boxes
from tools.graph_counts import run_counted


def trips_of_exact_nms(boxes, scores, iou_threshold, max_output):
    """Holds the result to torchvision's, and gives the trips."""
    boxes, scores = np.array(boxes, "f4"), np.array(scores, "f4")
    settings = {"iou_threshold": iou_threshold, "score_threshold": 0.0, "max_output": max_output}
    counted = run_counted(BATCHED_NMS, [boxes, scores], settings)
    for image, (count, kept_boxes, _, groups) in enumerate(zip(*counted.outputs, strict=True)):
        expected = sorted(
            (-scores[image, group, index], group, index)
            for group in range(scores.shape[1])
            for index in torchvision.ops.nms(
                torch.from_numpy(boxes[image, group]), torch.from_numpy(scores[image, group]), iou_threshold
            ).tolist()
            if scores[image, group, index] > 0
        )[:max_output]
        assert count == len(expected) > 0
        assert kept_boxes[: len(expected)].tolist() == [boxes[image, group, i].tolist() for _, group, i in expected]
        assert groups[: len(expected)].tolist() == [group for _, group, _ in expected]
    return counted.trips


def clusters(rng, shape, objects):
    """Boxes that crowd round a few objects, and score better the nearer they are."""
    true = random_boxes(rng, (objects,), extent=800, largest=300)[rng.integers(objects, size=shape)]
    misses = rng.normal(0, 0.12, (*shape, 4))
    boxes = true + misses * np.tile(true[..., 2:] - true[..., :2], 2)
    return boxes, np.exp(-np.abs(misses).sum(-1)) * rng.uniform(0.8, 1, shape)


def chain(size, length):
    """`size` boxes, best first, that are apart but for the last `length`: each of those suppresses the next."""
    left = np.cumsum(np.where(np.arange(size) > size - length, 1, 10))
    return np.stack([left, 0 * left, left + 4, 0 * left + 4], 1), np.linspace(1, 0.5, size)


def test_crowded_proposals_take_two_trips_at_most():
    assert trips_of_exact_nms(*clusters(np.random.default_rng(0), (1, 5, 1000), 12), 0.7, 1000) <= 2


def test_crowded_detections_take_one_trip():
    rng = np.random.default_rng(0)
    boxes, scores = clusters(rng, (1, 20, 400), 4)
    assert trips_of_exact_nms(boxes, scores * (rng.random(scores.shape) < 0.1), 0.5, 100) == 1


@pytest.mark.parametrize("length", [GROUP_ROUNDS - 1, GROUP_ROUNDS, GROUP_ROUNDS + 1, 100])
def test_a_chain_in_one_image_takes_a_round_a_link(length):
    boxes, scores = zip(chain(120, 0), chain(120, length), strict=True)
    trips = trips_of_exact_nms(np.array(boxes)[:, None], np.array(scores)[:, None], 0.5, 120)
    assert trips == -(-length // GROUP_ROUNDS)


def test_a_chain_that_is_too_weak_for_the_output_takes_no_more_trips():
    boxes, scores = chain(200, 100)
    assert trips_of_exact_nms([[boxes]], [[scores]], 0.5, 90) == 1


@pytest.mark.parametrize("size", [100, CHUNK + 40])
def test_a_chain_that_a_chunk_leaves_unsettled_goes_on_in_the_next(size):
    boxes, scores = np.zeros((2, 150, size, 4)), np.zeros((2, 150, size))
    boxes[0, 0], scores[0, 0] = chain(size, 0)
    boxes[1, 7], scores[1, 7] = chain(size, 70)
    boxes[:, :, : size - 70] = [-9, -9, -5, -5]  # of these one stays, so the output never fills
    assert 1 < trips_of_exact_nms(boxes, scores, 0.5, 75) <= 2 + 70 // CHUNK_ROUNDS


def test_groups_of_one_box_need_no_loop():
    rng = np.random.default_rng(0)
    assert trips_of_exact_nms(random_boxes(rng, (2, 40, 1)), rng.normal(size=(2, 40, 1)), 0.5, 50) == 0
