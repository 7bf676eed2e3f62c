"""Multi-level ROIAlign: a fixed-size crop for each box, from the pyramid level that suits its area."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor

from deploy_rcnn.ops import kernels
from deploy_rcnn.ops.boxes import area
from deploy_rcnn.ops.cpu_crops import sum_crops


def runs_as_kernel(device: torch.device, levels: int, channels: int) -> bool:
    if not kernels.run_on(device):
        return False
    from rcnn_plugins.roi_align import takes

    return takes(levels, channels)


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, settings: dict[str, Any], boxes: Tensor, *features: Tensor) -> Tensor:
        from rcnn_plugins import eager, roi_align

        context.settings = settings
        context.shapes = [level.shape for level in features]
        context.save_for_backward(boxes)
        return roi_align.roi_align(eager.run, *features, boxes, **settings)[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        from rcnn_plugins import eager, roi_align

        (boxes,) = context.saved_tensors
        totals = [boxes.new_zeros(b, h, w, f).permute(0, 3, 1, 2) for b, f, h, w in context.shapes]
        roi_align.roi_align(partial(eager.run_backward, gradient), *totals, boxes, **context.settings)
        return None, None, *(total.to(gradient.dtype) for total in totals)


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
    if runs_as_kernel(features[0].device, len(features), features[0].shape[1]):
        sampling = {"crop_size": crop_size, "sampling_ratio": sampling_ratio, "aligned": aligned}
        return _Kernel.apply({"strides": strides, "min_areas": min_areas, **sampling}, boxes, *features)
    if sampling_ratio and boxes.device.type == "cpu":
        return sum_crops(features, boxes, _levels(boxes, min_areas), strides, crop_size, sampling_ratio, aligned)
    pool = partial(torchvision.ops.roi_align, sampling_ratio=sampling_ratio, aligned=aligned)
    return _by_level(pool, features, boxes, strides, min_areas, crop_size)


def differentiable_roi_pool(
    features: list[Tensor], boxes: Tensor, strides: list[int], min_areas: list[float], crop_size: int
) -> Tensor:
    """The same with RoIPool, which rounds each bin to whole cells and takes their maximum."""
    return _by_level(torchvision.ops.roi_pool, features, boxes, strides, min_areas, crop_size)


def _levels(boxes: Tensor, min_areas: list[float]) -> Tensor:
    return (area(boxes)[..., None] >= boxes.new_tensor(min_areas[1:])).sum(-1)


def _by_level(
    pool: Callable[..., Tensor],
    features: list[Tensor],
    boxes: Tensor,
    strides: list[int],
    min_areas: list[float],
    crop_size: int,
) -> Tensor:
    crops = _output(features, boxes, strides, min_areas, crop_size)
    levels = _levels(boxes, min_areas)
    for level, (feature, stride) in enumerate(zip(features, strides, strict=True)):
        image, row = (levels == level).nonzero(as_tuple=True)
        regions = torch.cat([image[:, None].float(), boxes[image, row]], 1)
        crops[image, row] = pool(feature.float(), regions, crop_size, 1 / stride).permute(0, 2, 3, 1).to(crops.dtype)
    return crops


def _output(features: list[Tensor], boxes: Tensor, _strides: object, _areas: object, size: int, *_: object) -> Tensor:
    return features[0].new_empty((*boxes.shape[:2], size, size, features[0].shape[1]))


# Each as one opaque op, for inference and export.
roi_align = torch.library.custom_op("deploy_rcnn::roi_align", differentiable_roi_align, mutates_args=())
roi_pool = torch.library.custom_op("deploy_rcnn::roi_pool", differentiable_roi_pool, mutates_args=())
roi_align.register_fake(_output)
roi_pool.register_fake(_output)
