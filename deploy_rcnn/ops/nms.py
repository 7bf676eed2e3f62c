"""Non-maximum suppression over [image, group, box]. A group is a pyramid level or a class."""

import numpy as np
import torch
import torchvision
from torch import Tensor

from deploy_rcnn.ops import kernels


@torch.library.custom_op("deploy_rcnn::batched_nms", mutates_args=())
def batched_nms(
    boxes: Tensor, scores: Tensor, iou_threshold: float, score_threshold: float, max_output: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Greedy NMS within each group, then each image's best `max_output` survivors. Ties go to the lower index.

    Args:
        boxes: [B, G, N, 4].
        scores: [B, G, N].
        iou_threshold: a box goes if its IoU with a better, kept one is above this.
        score_threshold: only scores above this take part.

    Returns:
        The int32 count [B, 1], FP32 boxes [B, K, 4] and scores [B, K], and int32 groups [B, K]. Rows past the count
        are zero.
    """
    if kernels.run_on(boxes.device):
        from rcnn_plugins import eager, nms

        limits = {"iou_threshold": iou_threshold, "score_threshold": score_threshold}
        return tuple(nms.batched_nms(eager.run, boxes, scores, **limits, max_output=max_output))
    counts, best_boxes, best_scores, groups = _outputs(boxes, scores, iou_threshold, score_threshold, max_output)
    boxes, scores = boxes.float(), scores.float()
    iou_threshold = float(np.float32(iou_threshold))  # torchvision would compare in FP64, unlike every other backend
    candidates = scores > score_threshold
    kept = torch.zeros_like(candidates)
    for image, group in candidates.any(-1).nonzero().tolist():
        index = candidates[image, group].nonzero()[:, 0]
        survivors = torchvision.ops.nms(boxes[image, group, index], scores[image, group, index], iou_threshold)
        kept[image, group, index[survivors]] = True
    for image in range(len(boxes)):
        group, index = kept[image].nonzero(as_tuple=True)
        best = scores[image, group, index].argsort(descending=True, stable=True)[:max_output]
        group = group[best]
        index = index[best]
        count = len(best)
        counts[image] = count
        best_boxes[image, :count] = boxes[image, group, index]
        best_scores[image, :count] = scores[image, group, index]
        groups[image, :count] = group
    return counts, best_boxes, best_scores, groups


@batched_nms.register_fake
def _outputs(
    boxes: Tensor, scores: Tensor, iou_threshold: float, score_threshold: float, max_output: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    batch = boxes.shape[0]
    return (
        boxes.new_zeros((batch, 1), dtype=torch.int32),
        boxes.new_zeros((batch, max_output, 4), dtype=torch.float32),
        boxes.new_zeros((batch, max_output), dtype=torch.float32),
        boxes.new_zeros((batch, max_output), dtype=torch.int32),
    )
