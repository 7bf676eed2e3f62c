import math

import numpy as np
import torch
import torchvision

from deploy_rcnn.ops.anchors import cell_anchors, grid_anchors
from deploy_rcnn.ops.boxes import decode, encode, pairwise_iou
from tests.support.op_backends import random_boxes

WEIGHTS = (10, 10, 5, 5)


def test_deltas_are_those_of_the_rcnn_paper():
    deltas = encode(torch.tensor([10.0, 0, 50, 10]), torch.tensor([0.0, 0, 20, 20]), WEIGHTS)
    torch.testing.assert_close(deltas, torch.tensor([10, -2.5, 5 * math.log(2), 5 * math.log(0.5)]))


def test_decoding_undoes_encoding():
    boxes, references = torch.from_numpy(random_boxes(np.random.default_rng(0), (2, 200), largest=60))
    torch.testing.assert_close(
        decode(encode(boxes, references, WEIGHTS), references, WEIGHTS), boxes, atol=1e-3, rtol=0
    )


def test_growth_stops_at_62_and_a_half_times():
    box = decode(torch.tensor([0.0, 0, 100, 0]), torch.tensor([-1.0, -1, 1, 1]))
    torch.testing.assert_close(box, torch.tensor([-62.5, -1, 62.5, 1]))


def test_iou_agrees_with_torchvision():
    first, second = torch.from_numpy(random_boxes(np.random.default_rng(0), (2, 50)))
    torch.testing.assert_close(pairwise_iou(first, second), torchvision.ops.box_iou(first, second))


def test_a_50x38_map_with_9_anchors_a_cell_has_17100():
    anchors = grid_anchors(cell_anchors((128, 256, 512), (0.5, 1, 2)), (38, 50), (16, 16))
    assert anchors.shape == (17100, 4)
    assert anchors[(2 * 50 + 3) * 9 + 4].tolist() == [48 - 128, 32 - 128, 48 + 128, 32 + 128]
