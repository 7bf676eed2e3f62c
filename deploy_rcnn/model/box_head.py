"""The second stage: crop each proposal, classify it, refine it. Shape letters are in `contract`."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from deploy_rcnn.config import ModelConfig
from deploy_rcnn.model.backbone import last_stage
from deploy_rcnn.model.rpn import Proposals, convolutions
from deploy_rcnn.ops.boxes import large_enough
from deploy_rcnn.ops.candidates import class_candidates
from deploy_rcnn.ops.nms import batched_nms
from deploy_rcnn.ops.roi_align import differentiable_roi_align, differentiable_roi_pool, roi_align, roi_pool


class HeadOutputs(NamedTuple):
    crops: Tensor  # [B, R, P, P, F]
    logits: Tensor  # [B, R, C + 1], the background last
    deltas: Tensor  # [B, R, C, 4]


class BoxHead(nn.Module):
    def __init__(self, config: ModelConfig, classes: int, pretrained: bool = False) -> None:
        super().__init__()
        self.config = config
        self.convolutions: nn.Module
        self.trunk = nn.Sequential()
        if config.residual_head:
            self.convolutions, width = last_stage(config, pretrained)
        else:
            self.convolutions = convolutions(config.pyramid_width, config.head_convolutions)
            width = config.crop_size**2 * config.pyramid_width
            for _ in range(config.head_linear_layers):
                self.trunk.extend([nn.Linear(width, config.head_width), nn.ReLU(inplace=True)])
                width = config.head_width
        self.logits = nn.Linear(width, classes + 1)
        self.deltas = nn.Linear(width, 4 * classes)
        for layer, deviation in ((self.logits, 0.01), (self.deltas, 0.001)):
            nn.init.normal_(layer.weight, std=deviation)
            nn.init.zeros_(layer.bias)

    def forward(self, pyramid: list[Tensor], boxes: Tensor) -> HeadOutputs:
        return self.classify(self.crop(pyramid, boxes))

    def classify(self, crops: Tensor) -> HeadOutputs:
        batch, rows = crops.shape[:2]
        maps = self.convolutions(crops.flatten(0, 1).permute(0, 3, 1, 2))
        hidden = self.trunk(maps.mean((2, 3)) if self.config.residual_head else maps.permute(0, 2, 3, 1).flatten(1))
        logits, deltas = self.logits(hidden), self.deltas(hidden)
        return HeadOutputs(crops, logits.reshape(batch, rows, -1), deltas.reshape(batch, rows, -1, 4))

    def crop(self, pyramid: list[Tensor], boxes: Tensor) -> Tensor:
        config = self.config
        learning = pyramid[0].requires_grad
        shared = (pyramid[: len(config.crop_strides)], boxes, config.crop_strides, config.level_areas, config.crop_size)
        if config.pooling == "max":
            return (differentiable_roi_pool if learning else roi_pool)(*shared)
        return (differentiable_roi_align if learning else roi_align)(*shared, config.sampling_ratio, config.aligned)

    def detect(self, head: HeadOutputs, proposals: Proposals, image_sizes: Tensor) -> tuple[Tensor, ...]:
        """The four outputs of the graph contract."""
        config = self.config
        boxes, scores = class_candidates(
            head.logits, head.deltas, proposals.boxes, proposals.count, image_sizes, config
        )
        found = batched_nms(boxes, scores, config.nms_iou, config.score_threshold, config.max_detections)
        return self._without_small(*found[1:]) if config.size_filter_last else found

    def _without_small(self, boxes: Tensor, scores: Tensor, classes: Tensor) -> tuple[Tensor, ...]:
        """With each row a group of its own, NMS suppresses nothing, and only closes the gaps."""
        scores = torch.where(large_enough(boxes, self.config.min_detection_size), scores, 0.0)
        count, boxes, scores, rows = batched_nms(boxes[:, :, None], scores[:, :, None], 1.0, 0.0, scores.shape[1])
        return count, boxes, scores, classes.gather(1, rows.long()) * (scores > 0).int()
