"""Proposal selection: top-k, decode and clip."""

from itertools import pairwise

import torch
from torch import Tensor

from deploy_rcnn.ops import kernels
from deploy_rcnn.ops.boxes import clip, decode, large_enough
from rcnn_plugins import EMPTY


@torch.library.custom_op("deploy_rcnn::select_proposals", mutates_args=())
def select_proposals(
    objectness: Tensor,
    deltas: Tensor,
    anchors: Tensor,
    level_starts: Tensor,
    image_sizes: Tensor,
    top_k: int,
    min_size: float,
) -> tuple[Tensor, Tensor]:
    """The boxes of each level's `top_k` anchors, best first. Ties go to the lower index.

    Args:
        objectness: [B, A] logits, level after level.
        deltas: [B, A, 4].
        anchors: [A, 4].
        level_starts: int32 [L + 1]: where each level begins, then A.
        image_sizes: int32 [B, 2]: height and width to clip to.

    Returns:
        FP32 boxes [B, L, top_k, 4] and logits [B, L, top_k]. A box with a side under `min_size` scores `EMPTY`,
        and so do the zero boxes that fill up a level with too few anchors.
    """
    if kernels.run_on(objectness.device):
        from rcnn_plugins import eager, proposals

        inputs = (objectness, deltas, anchors, level_starts, image_sizes)
        return tuple(proposals.select_proposals(eager.run, *inputs, top_k=top_k, min_size=min_size))
    boxes, scores = _outputs(objectness, deltas, anchors, level_starts, image_sizes, top_k, min_size)
    for level, (start, end) in enumerate(pairwise(level_starts.tolist())):
        logits, order = objectness[:, start:end].sort(descending=True, stable=True)
        best = order[:, :top_k] + start
        scores[:, level, : best.shape[1]] = logits[:, :top_k]
        boxes[:, level, : best.shape[1]] = decode(deltas.take_along_dim(best[..., None], 1), anchors[best])
    boxes = clip(boxes, image_sizes)
    return boxes, scores.where(large_enough(boxes, min_size), EMPTY)


@select_proposals.register_fake
def _outputs(
    objectness: Tensor,
    deltas: Tensor,
    anchors: Tensor,
    level_starts: Tensor,
    image_sizes: Tensor,
    top_k: int,
    min_size: float,
) -> tuple[Tensor, Tensor]:
    shape = (objectness.shape[0], level_starts.shape[0] - 1, top_k)
    return anchors.new_zeros((*shape, 4)), anchors.new_full(shape, EMPTY)
