"""The region proposal network. Shape letters are in `contract`."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from deploy_rcnn.config import ModelConfig
from deploy_rcnn.ops.anchors import AnchorGenerator, Anchors
from deploy_rcnn.ops.boxes import with_limited_shrinking
from deploy_rcnn.ops.nms import batched_nms
from deploy_rcnn.ops.proposals import select_proposals
from rcnn_plugins import EMPTY


class Proposals(NamedTuple):
    count: Tensor  # type: ignore[assignment]  # int32 [B, 1]
    boxes: Tensor  # [B, R, 4]: best first, zero past the count
    logits: Tensor | None = None  # [B, R], where they come from the RPN

    @property
    def real(self) -> Tensor:
        """bool [B, R]."""
        return torch.arange(self.boxes.shape[1], device=self.boxes.device) < self.count


class RpnOutputs(NamedTuple):
    anchors: Anchors
    objectness: Tensor  # [B, A]
    deltas: Tensor  # [B, A, 4]
    proposals: Proposals


def convolutions(width: int, count: int) -> nn.Sequential:
    """3x3 convolutions, each with its ReLU."""
    pairs = ((nn.Conv2d(width, width, 3, padding=1), nn.ReLU(inplace=True)) for _ in range(count))
    return nn.Sequential(*chain.from_iterable(pairs))


class RegionProposalNetwork(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        width = config.pyramid_width
        self.trunk = convolutions(width, config.rpn_convolutions)
        self.objectness = nn.Conv2d(width, config.anchors_per_cell, 1)
        self.deltas = nn.Conv2d(width, 4 * config.anchors_per_cell, 1)
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, std=0.01 if name.endswith("weight") else 0)
        self.anchors = AnchorGenerator(config)

    def forward(self, pyramid: list[Tensor], input_size: Sequence[int], image_sizes: Tensor) -> RpnOutputs:
        batch = image_sizes.shape[0]
        hidden = [self.trunk(features) for features in pyramid]
        objectness = torch.cat([self.objectness(x).permute(0, 2, 3, 1).reshape(batch, -1) for x in hidden], 1)
        deltas = torch.cat([self.deltas(x).permute(0, 2, 3, 1).reshape(batch, -1, 4) for x in hidden], 1)

        anchors = self.anchors(tuple(features.shape[2:] for features in pyramid), input_size)
        proposals = self.propose(objectness.detach(), deltas.detach(), anchors, image_sizes)
        return RpnOutputs(anchors, objectness, deltas, proposals)

    def propose(self, objectness: Tensor, deltas: Tensor, anchors: Anchors, image_sizes: Tensor) -> Proposals:
        config = self.config
        boxes, scores = select_proposals(
            objectness,
            with_limited_shrinking(deltas) if config.limit_shrinking else deltas,
            *anchors,
            image_sizes,
            config.proposals_per_level,
            config.min_proposal_size,
        )
        lowest = config.proposal_score_threshold
        lowest_logit = math.log(lowest / max(1 - lowest, 1e-30)) if lowest else EMPTY
        count, boxes, logits, _ = batched_nms(boxes, scores, config.proposal_nms_iou, lowest_logit, config.proposals)
        return Proposals(count, boxes, logits)
