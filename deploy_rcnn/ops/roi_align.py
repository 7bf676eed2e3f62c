"""Multi-level ROIAlign: a fixed-size crop for each box, from the pyramid level that suits its area."""

import torch
import torchvision
from torch import Tensor

from deploy_rcnn.ops.boxes import area


def differentiable_roi_align(
    features: list[Tensor],
    boxes: Tensor,
    strides: list[int],
    min_areas: list[float],
    crop_size: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """Crops [B, R, P, P, F], channel last, in the type of the features.

    Args:
        features: [B, F, H / stride, W / stride] for each level, finest first.
        boxes: FP32 [B, R, 4], in input pixels.
        min_areas: a box takes the last level whose area it reaches.
        sampling_ratio: samples a bin side; 0 takes as many as the bin has pixels.
        aligned: whether pixel centres lie at half-integers. If not, a box is also at least one cell wide.
    """
    crops = _output(features, boxes, strides, min_areas, crop_size, sampling_ratio, aligned)
    levels = (area(boxes)[..., None] >= boxes.new_tensor(min_areas[1:])).sum(-1)
    for level, (feature, stride) in enumerate(zip(features, strides, strict=True)):
        image, row = (levels == level).nonzero(as_tuple=True)
        regions = torch.cat([image[:, None].float(), boxes[image, row]], 1)
        pooled = torchvision.ops.roi_align(feature.float(), regions, crop_size, 1 / stride, sampling_ratio, aligned)
        crops[image, row] = pooled.permute(0, 2, 3, 1).to(crops.dtype)
    return crops


roi_align = torch.library.custom_op("deploy_rcnn::roi_align", differentiable_roi_align, mutates_args=())
"""The same as one opaque op, for inference and export."""


@roi_align.register_fake
def _output(
    features: list[Tensor],
    boxes: Tensor,
    strides: list[int],
    min_areas: list[float],
    crop_size: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    return features[0].new_empty((*boxes.shape[:2], crop_size, crop_size, features[0].shape[1]))
