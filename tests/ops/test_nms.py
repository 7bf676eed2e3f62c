import numpy as np
import pytest
import torch
import torchvision

from deploy_rcnn.contract import BATCHED_NMS
from rcnn_plugins import EMPTY
from tests.support.op_backends import random_boxes


def iou(a, b):
    shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return shared and shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


def nms_by_loop(boxes, scores, iou_threshold, score_threshold, max_output):
    """One image's kept (group, index) pairs, best first."""
    kept, boxes = [], boxes.tolist()
    for group, index in sorted(np.ndindex(scores.shape), key=lambda at: -scores[at]):
        rivals = (boxes[g][i] for g, i in kept if g == group)
        if scores[group, index] > score_threshold and all(iou(boxes[group][index], x) <= iou_threshold for x in rivals):
            kept.append((group, index))
    return kept[:max_output]


def nms(run_op, boxes, scores, iou_threshold=0.5, score_threshold=0.05, max_output=10, dtype=np.float32):
    settings = {"iou_threshold": iou_threshold, "score_threshold": score_threshold, "max_output": max_output}
    return run_op(BATCHED_NMS, np.array(boxes, dtype), np.array(scores, dtype), **settings)


def assert_rows(outputs, image, boxes, scores, kept):
    count, best_boxes, best_scores, groups = (x[image] for x in outputs)
    assert [x.dtype for x in outputs] == [np.int32, np.float32, np.float32, np.int32]
    assert count.tolist() == [len(kept)]
    spare = len(best_scores) - len(kept)
    assert best_boxes.tolist() == [boxes[at].tolist() for at in kept] + [[0, 0, 0, 0]] * spare
    assert best_scores.tolist() == [scores[at] for at in kept] + [0] * spare
    assert groups.tolist() == [group for group, _ in kept] + [0] * spare


@pytest.mark.parametrize(
    ("shape", "max_output", "dtype"),
    [((3, 3, 70), 40, np.float32), ((1, 2, 600), 300, np.float32), ((1, 35, 5), 200, np.float16), ((1, 1, 1), 3, "f4")],
)
def test_agrees_with_the_loop(run_op, shape, max_output, dtype):
    rng = np.random.default_rng(0)
    boxes = random_boxes(rng, shape, extent=100).astype(dtype)
    scores = rng.uniform(size=shape).round(2).astype(dtype)  # with many ties
    scores[1:2] = 0  # a blank image between two busy ones
    outputs = nms(run_op, boxes, scores, 0.3, 0.125, max_output, dtype)
    for image in range(shape[0]):
        kept = nms_by_loop(boxes[image], scores[image], 0.3, 0.125, max_output)
        assert bool(kept) == (image != 1)
        assert_rows(outputs, image, boxes[image], scores[image], kept)


@pytest.mark.slow
def test_6000_boxes_in_a_group_agree_with_torchvision(run_op, request):
    if "kernels" in request.keywords and not torch.cuda.is_available():
        pytest.skip("the interpreter is slow at this size, and the plugin graph runs the same kernels")
    rng = np.random.default_rng(1)
    boxes = random_boxes(rng, (6000,), extent=120)
    scores = rng.permutation(6000).astype(np.float32) - 3000
    boxes[scores.argmin()] = [500, 500, 510, 510]  # the very last one survives
    kept = torchvision.ops.nms(torch.from_numpy(boxes), torch.from_numpy(scores), 0.25).tolist()
    assert kept[-1] == scores.argmin()
    outputs = nms(run_op, [[boxes]], [[scores]], 0.25, EMPTY, 1000)
    assert_rows(outputs, 0, boxes[None], scores[None], [(0, index) for index in kept])


def test_a_long_chain_of_overlaps_keeps_every_other_box(run_op):
    boxes = np.array(
        [[[x, 0, x + 4, 4] for x in range(300)]], np.float32
    )  # IoU 0.6 with the next, 1/3 with the one after
    scores = np.linspace(1, 0.5, 300, dtype=np.float32)[None]
    outputs = nms(run_op, [boxes], [scores], max_output=200)
    assert_rows(outputs, 0, boxes, scores, [(0, index) for index in range(0, 300, 2)])


def test_fp16_boxes_whose_areas_overflow_are_suppressed(run_op):
    count, *_ = nms(run_op, [[[[0, 0, 400, 400], [10, 10, 410, 410]]]], [[[0.9, 0.8]]], dtype=np.float16)
    assert count == 1


def test_fp16_boxes_of_class_79_are_suppressed(run_op):
    boxes, scores = np.zeros((1, 80, 2, 4)), np.zeros((1, 80, 2))
    boxes[0, 79], scores[0, 79] = [[830, 830, 930, 930], [835, 835, 935, 935]], [0.8, 0.9]
    count, kept, _, groups = nms(run_op, boxes, scores, dtype=np.float16)
    assert (count.item(), kept[0, 0].tolist(), groups[0, 0]) == (1, [835, 835, 935, 935], 79)


def test_equal_scores_go_to_the_lower_index(run_op):
    group = [[1, 0, 11, 10], [0, 0, 10, 10], [50, 50, 60, 60]]
    _, boxes, _, groups = nms(run_op, [[group, group]], np.full((1, 2, 3), 0.5), max_output=3)
    assert boxes[0].tolist() == [group[0], group[2], group[0]]
    assert groups[0].tolist() == [0, 0, 1]


@pytest.mark.parametrize(("height", "threshold"), [(5, 0.5), (3, 0.3), (7, 0.7)])
def test_an_iou_of_exactly_the_threshold_keeps_both(run_op, height, threshold):
    count, *_ = nms(run_op, [[[[0, 0, 10, 10], [0, 0, 10, height]]]], [[[0.9, 0.8]]], threshold)
    assert count == 2


def test_a_score_of_exactly_the_threshold_is_left_out(run_op):
    count, *_ = nms(run_op, [[[[0, 0, 1, 1], [5, 5, 6, 6]]]], [[[0.05, 0.06]]])
    assert count == 1


def test_500_separate_objects_give_500_detections(run_op):
    boxes = [[10 * x, 10 * y, 10 * x + 8, 10 * y + 8] for x in range(25) for y in range(20)]
    count, kept, *_ = nms(run_op, [[boxes]], np.full((1, 1, 500), 0.9), max_output=1000)
    assert count == 500
    assert kept[0, :500].tolist() == boxes
