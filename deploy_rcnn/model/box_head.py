"""The second stage: crop each proposal, classify it, refine it. Shape letters are in `contract`."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from deploy_rcnn.config import ModelConfig
from deploy_rcnn.model.rpn import Proposals
from deploy_rcnn.ops.boxes import clip, decode, large_enough
from deploy_rcnn.ops.nms import batched_nms
from deploy_rcnn.ops.roi_align import differentiable_roi_align, roi_align
from rcnn_plugins import EMPTY


class HeadOutputs(NamedTuple):
    crops: Tensor  # [B, R, P, P, F]
    logits: Tensor  # [B, R, C + 1], the background last
    deltas: Tensor  # [B, R, C, 4]


class BoxHead(nn.Module):
    def __init__(self, config: ModelConfig, classes: int) -> None:
        super().__init__()
        self.config = config
        width = config.head_width
        self.trunk = nn.Sequential(
            nn.Linear(config.crop_size**2 * config.pyramid_width, width),
            nn.ReLU(inplace=True),
            nn.Linear(width, width),
            nn.ReLU(inplace=True),
        )
        self.logits = nn.Linear(width, classes + 1)
        self.deltas = nn.Linear(width, 4 * classes)
        for layer, deviation in ((self.logits, 0.01), (self.deltas, 0.001)):
            nn.init.normal_(layer.weight, std=deviation)
            nn.init.zeros_(layer.bias)

    def forward(self, pyramid: list[Tensor], boxes: Tensor) -> HeadOutputs:
        config, (batch, rows) = self.config, boxes.shape[:2]
        crops = (differentiable_roi_align if pyramid[0].requires_grad else roi_align)(
            pyramid[: len(config.strides)],
            boxes,
            list(config.strides),
            config.level_areas,
            config.crop_size,
            config.sampling_ratio,
            config.aligned,
        )
        hidden = self.trunk(crops.reshape(batch * rows, -1))
        logits, deltas = self.logits(hidden), self.deltas(hidden)
        return HeadOutputs(crops, logits.reshape(batch, rows, -1), deltas.reshape(batch, rows, -1, 4))

    def detect(self, head: HeadOutputs, proposals: Proposals, image_sizes: Tensor) -> tuple[Tensor, ...]:
        """The four outputs of the graph contract."""
        config = self.config
        scores = head.logits.float().softmax(-1)[..., :-1].transpose(1, 2)  # [B, C, R]
        boxes = decode(head.deltas.transpose(1, 2), proposals.boxes[:, None], config.delta_weights)
        boxes = clip(boxes, image_sizes)
        scores = torch.where(proposals.real[:, None] & large_enough(boxes, config.min_detection_size), scores, EMPTY)
        return batched_nms(boxes, scores, config.nms_iou, config.score_threshold, config.max_detections)
