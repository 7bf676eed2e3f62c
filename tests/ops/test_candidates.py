from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import clip_boxes_to_image

from deploy_rcnn.config import ModelConfig
from deploy_rcnn.ops.candidates import class_candidates
from tests.support.op_backends import random_boxes


@pytest.mark.parametrize(
    ("classes", "dtype", "both_sides"),
    [(3, torch.float32, False), (300, torch.float16, True), (1, torch.float32, True)],
)
def test_agrees_with_torchvision(op_device, classes, dtype, both_sides):
    torch.manual_seed(0)
    config = replace(ModelConfig(), delta_weights=(10, 8, 5, 4), limit_shrinking=both_sides, min_detection_size=0.3)
    logits, deltas = (scale * torch.randn(2, 21, *shape) for scale, shape in ((4, [classes + 1]), (12, [classes, 4])))
    proposals = torch.from_numpy(random_boxes(np.random.default_rng(0), (2, 21)))
    count, sizes = torch.tensor([[21], [10]]).int(), torch.tensor([[200, 260], [240, 180]]).int()
    logits, deltas = logits.to(dtype), deltas.to(dtype)
    inputs = (x.to(op_device) for x in (logits, deltas, proposals, count, sizes))
    boxes, scores = (x.cpu().transpose(1, 2) for x in class_candidates(*inputs, config))

    for image in range(2):
        moves = deltas[image].float()
        if both_sides:
            moves[..., 2:] = moves[..., 2:].maximum(-np.log(62.5) * torch.tensor([5, 4]))
        theirs = BoxCoder(config.delta_weights).decode_single(moves.flatten(1), proposals[image]).view(21, classes, 4)
        theirs, shares = clip_boxes_to_image(theirs, sizes[image].tolist()), logits[image].float().softmax(1)[:, :-1]
        wanted = (shares > 0.05) & ((theirs[..., 2:] - theirs[..., :2]).amin(2) >= 0.3)
        wanted[count[image] :] = False
        assert wanted.any()
        assert torch.equal(scores[image] > 0.05, wanted)
        torch.testing.assert_close(scores[image][wanted], shares[wanted], atol=1e-6, rtol=0)
        torch.testing.assert_close(boxes[image][wanted], theirs[wanted], atol=1e-3, rtol=0)
