"""From the box head's outputs to the input of the final NMS."""

import torch
from torch import Tensor

from deploy_rcnn.config import ModelConfig
from deploy_rcnn.ops import kernels
from deploy_rcnn.ops.boxes import clip, decode, large_enough
from rcnn_plugins import EMPTY


def class_candidates(
    logits: Tensor, deltas: Tensor, proposals: Tensor, count: Tensor, image_sizes: Tensor, config: ModelConfig
) -> tuple[Tensor, Tensor]:
    """FP32 boxes [B, C, R, 4] and scores [B, C, R]. A box is only meaningful where its score passes the threshold.

    Args:
        logits: [B, R, C + 1], the background last.
        deltas: [B, R, C, 4].
        proposals: [B, R, 4], of which the first `count` [B, 1] are real. The others score `EMPTY`, as do small boxes.
    """
    min_size = 0.0 if config.size_filter_last else config.min_detection_size
    if kernels.run_on(logits.device):
        from rcnn_plugins import candidates, eager

        boxes, scores = eager.run(
            candidates.SCORE_AND_DECODE,
            *(logits, deltas, proposals, count, image_sizes),
            weights=config.delta_weights,
            limit_shrinking=config.limit_shrinking,
            score_threshold=config.score_threshold,
            min_size=min_size,
        )
        return boxes, scores
    scores = logits.float().softmax(-1)[..., :-1].transpose(1, 2)
    boxes = decode(deltas.transpose(1, 2), proposals[:, None], config.delta_weights, config.limit_shrinking)
    boxes = clip(boxes, image_sizes)
    real = torch.arange(proposals.shape[1], device=proposals.device) < count
    return boxes, torch.where(real[:, None] & large_enough(boxes, min_size), scores, EMPTY)
