import math
from itertools import pairwise

import numpy as np
import pytest
import torch
import torchvision
from torchvision.models.detection._utils import BoxCoder

from deploy_rcnn.contract import SELECT_PROPOSALS
from rcnn_plugins import EMPTY
from tests.support.op_backends import random_boxes


def box_by_hand(anchor, deltas, height, width):
    (x1, y1, x2, y2), (dx, dy, dw, dh) = anchor.tolist(), deltas.tolist()
    x, y = (x1 + x2) / 2 + dx * (x2 - x1), (y1 + y2) / 2 + dy * (y2 - y1)
    w, h = (x2 - x1) * min(math.exp(dw), 62.5), (y2 - y1) * min(math.exp(dh), 62.5)
    return [
        min(max(v, 0), end)
        for v, end in zip((x - w / 2, y - h / 2, x + w / 2, y + h / 2), (width, height) * 2, strict=True)
    ]


@pytest.mark.parametrize(
    ("batch", "levels", "top_k", "dtype"),
    [(2, [20000, 300, 7], 50, "f4"), (2, [500, 40], 40, "f2"), (1, [18000], 6000, "f4"), (1, [45000], 2048, "f4")],
)
def test_agrees_with_the_loop_and_with_torchvision(run_op, batch, levels, top_k, dtype):
    rng, starts = np.random.default_rng(0), np.cumsum([0, *levels], dtype="i4")
    logits = rng.normal(size=(batch, starts[-1])).round(2).astype(dtype)  # with many ties, and both zeros
    deltas = rng.normal(size=(batch, starts[-1], 4)).astype(dtype)
    deltas[:, ::5, 2] = 20  # past the clamp
    anchors, sizes = random_boxes(rng, (starts[-1],), largest=8), np.array([[150, 210], [220, 90]], "i4")[:batch]
    boxes, scores = run_op(SELECT_PROPOSALS, logits, deltas, anchors, starts, sizes, top_k=top_k, min_size=0.5)
    assert (boxes.shape, boxes.dtype, scores.dtype) == ((batch, len(levels), top_k, 4), np.float32, np.float32)
    assert 0.1 < (scores > EMPTY).mean() < 0.9

    for image in range(batch):
        for level, (start, end) in enumerate(pairwise(starts)):
            best = sorted(range(start, end), key=lambda index, row=logits[image]: -row[index])[:top_k]
            expected = np.array([box_by_hand(anchors[i], deltas[image, i], *sizes[image].tolist()) for i in best])
            large = (expected[:, 2:] - expected[:, :2]).min(1) >= 0.5
            np.testing.assert_allclose(boxes[image, level, : len(best)], expected, atol=1e-3)
            np.testing.assert_array_equal(
                scores[image, level, : len(best)], np.where(large, logits[image, best].astype("f4"), EMPTY)
            )
            assert not boxes[image, level, len(best) :].any()
            assert (scores[image, level, len(best) :] == EMPTY).all()

            theirs = BoxCoder((1, 1, 1, 1)).decode_single(
                torch.tensor(deltas[image, best]).float(), torch.tensor(anchors[best])
            )
            theirs = torchvision.ops.clip_boxes_to_image(theirs, sizes[image].tolist())
            np.testing.assert_allclose(boxes[image, level, : len(best)], theirs, atol=1e-3)
