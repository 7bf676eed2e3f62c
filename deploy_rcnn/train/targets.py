"""What each anchor and each proposal should predict, for a whole batch at once.

M is the most true boxes in one image of the batch. Other shape letters are in `contract`.
"""

from typing import NamedTuple

import torch
from torch import Generator, Tensor

from deploy_rcnn.model.rpn import Proposals
from deploy_rcnn.ops.boxes import pairwise_iou, sides

ANCHOR_POSITIVE_IOU = 0.55
ANCHOR_NEGATIVE_IOU = 0.3
ANCHOR_SAMPLES = 256
ANCHOR_POSITIVE_SHARE = 0.5
PROPOSAL_POSITIVE_IOU = 0.5
PROPOSAL_POSITIVE_SHARE = 0.5
JITTERED_COPIES, JITTER = 4, 0.1  # of each true box; and how far their edges move, as a share of its sides
_BOXES_AT_ONCE = 32  # bounds the IoU table, which has a row of 268,000 anchors a box at 800x1344


class Truth(NamedTuple):
    boxes: Tensor  # [B, M, 4], zero past each image's own
    labels: Tensor  # [B, M], -1 past each image's own


class Samples(NamedTuple):
    """S anchors or proposals an image, to learn from."""

    index: Tensor  # type: ignore[assignment]  # [B, S]: which of the candidates
    boxes: Tensor  # [B, S, 4]
    real: Tensor  # bool [B, S]: false where there were too few to choose from
    positive: Tensor  # bool [B, S]
    true_boxes: Tensor  # [B, S, 4], where positive
    true_labels: Tensor  # [B, S], where positive


def match(candidates: Tensor, true_boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each of [B or 1, N, 4] candidates: its highest IoU, that true box's index, and if it is a box's best."""
    ious, indices, bests = [], [], []
    for start in range(0, true_boxes.shape[1], _BOXES_AT_ONCE):
        table = pairwise_iou(true_boxes[:, start : start + _BOXES_AT_ONCE], candidates)  # [B, M, N]
        iou, index = table.max(1)
        ious.append(iou)
        indices.append(index + start)
        bests.append((table >= table.amax(2, keepdim=True).clamp(min=1e-9)).any(1))
    iou, part = torch.stack(ious).max(0)
    return iou, torch.stack(indices).gather(0, part[None])[0], torch.stack(bests).any(0)


def draw(
    positive: Tensor,
    negative: Tensor,
    count: int,
    positive_share: float,
    rivals: Tensor | float = 1,
    generator: Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Choose at random up to `positive_share` positives, and fill up with negatives. Gives indices, and which count.

    A positive's chance falls with its number of `rivals`.
    """
    luck = torch.rand(positive.shape, device=positive.device, generator=generator)
    lucky = (luck**rivals).where(positive, -1).topk(min(int(count * positive_share), luck.shape[1])).indices
    chosen = torch.zeros_like(positive).scatter_(1, lucky, True) & positive
    priority, index = torch.where(chosen, 2, luck.where(negative, -1)).topk(min(count, luck.shape[1]))
    return index, priority >= 0


def sample_anchors(anchors: Tensor, truth: Truth, generator: Generator | None = None) -> Samples:
    iou, matched, best = match(anchors[None], truth.boxes)
    positive = (iou >= ANCHOR_POSITIVE_IOU) | best
    negative = (iou < ANCHOR_NEGATIVE_IOU) & ~best
    index, real = draw(positive, negative, ANCHOR_SAMPLES, ANCHOR_POSITIVE_SHARE, generator=generator)
    return _samples(anchors[None], index, real, positive, matched, truth)


def sample_proposals(
    proposals: Proposals, truth: Truth, count: int, classes: int, generator: Generator | None = None
) -> Samples:
    """The true boxes and jittered copies join the proposals, so that every object has positives from the first step.

    An image's classes get like shares of the positives: else a crowd of one would leave a rare one none.
    """
    copies = truth.boxes.repeat(1, JITTERED_COPIES, 1)
    noise = torch.empty_like(copies).normal_(generator=generator)
    jittered = copies + noise.clamp(-4, 4) * JITTER * sides(copies).repeat(1, 1, 2)
    boxes = torch.cat([proposals.boxes, truth.boxes, jittered], 1)
    present = torch.cat([proposals.real, (truth.labels >= 0).repeat(1, 1 + JITTERED_COPIES)], 1)
    iou, matched, _ = match(boxes, truth.boxes)
    positive = present & (iou >= PROPOSAL_POSITIVE_IOU)
    labels = truth.labels.gather(1, matched).clamp(min=0)
    rivals = iou.new_zeros(len(labels), classes).scatter_add_(1, labels, positive.to(iou.dtype)).gather(1, labels)
    index, real = draw(positive, present & ~positive, count, PROPOSAL_POSITIVE_SHARE, rivals, generator)
    return _samples(boxes, index, real, positive, matched, truth)


def _samples(boxes: Tensor, index: Tensor, real: Tensor, positive: Tensor, matched: Tensor, truth: Truth) -> Samples:
    matched = matched.gather(1, index)
    return Samples(
        index,
        boxes.take_along_dim(index[..., None], 1),
        real,
        positive.gather(1, index) & real,
        truth.boxes.take_along_dim(matched[..., None], 1),
        truth.labels.gather(1, matched),
    )
