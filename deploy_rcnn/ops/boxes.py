"""Box arithmetic. Boxes are [..., 4]: x1, y1, x2, y2. Leading dimensions broadcast."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rcnn_plugins import MAX_LOG_SCALE

UNIT_WEIGHTS = (1.0, 1.0, 1.0, 1.0)


def sides(boxes: Tensor) -> Tensor:
    """[..., 2]: width and height."""
    return boxes[..., 2:] - boxes[..., :2]


def area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def _on_device(weights: Sequence[float], like: Tensor) -> Tensor:
    """Filled in where they are used: a copy from the host would wait for the GPU."""
    return torch.cat([like.new_full((1,), weight) for weight in weights])


def encode(boxes: Tensor, references: Tensor, weights: Sequence[float] = UNIT_WEIGHTS) -> Tensor:
    """The R-CNN deltas dx, dy, dw, dh that move `references` onto `boxes`."""
    size, reference_size = sides(boxes), sides(references)
    shift = (boxes[..., :2] + 0.5 * size) - (references[..., :2] + 0.5 * reference_size)
    return torch.cat([shift / reference_size, torch.log(size / reference_size)], -1) * _on_device(weights, boxes)


def decode(
    deltas: Tensor, references: Tensor, weights: Sequence[float] = UNIT_WEIGHTS, limit_shrinking: bool = False
) -> Tensor:
    """The inverse of `encode`, in FP32, with growth clamped so that `exp` cannot overflow."""
    deltas = deltas.float() / _on_device(weights, references)
    size = sides(references)
    centre = deltas[..., :2] * size + (references[..., :2] + 0.5 * size)
    half = 0.5 * (deltas[..., 2:].clamp(-MAX_LOG_SCALE if limit_shrinking else None, MAX_LOG_SCALE).exp() * size)
    return torch.cat([centre - half, centre + half], -1)


def with_limited_shrinking(deltas: Tensor) -> Tensor:
    """Unweighted deltas in FP32, with dw and dh clamped from below."""
    return torch.cat([deltas[..., :2].float(), deltas[..., 2:].float().clamp(min=-MAX_LOG_SCALE)], -1)


def clip(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Clip [B, G, N, 4] boxes to the [B, 2] heights and widths of their images."""
    height, width = image_sizes[:, :1].float(), image_sizes[:, 1:].float()
    return torch.minimum(boxes.clamp(min=0), torch.cat([width, height, width, height], 1)[:, None, None])


def large_enough(boxes: Tensor, min_size: float) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0] >= min_size) & (boxes[..., 3] - boxes[..., 1] >= min_size)


def pairwise_iou(first: Tensor, second: Tensor) -> Tensor:
    """[..., M, N] from [..., M, 4] and [..., N, 4]. Two empty boxes have an IoU of 0."""
    a = first[..., :, None, :]
    b = second[..., None, :, :]
    width = (torch.minimum(a[..., 2], b[..., 2]) - torch.maximum(a[..., 0], b[..., 0])).clamp_(min=0)
    height = (torch.minimum(a[..., 3], b[..., 3]) - torch.maximum(a[..., 1], b[..., 1])).clamp_(min=0)
    overlap = width.mul_(height)
    return overlap / (area(a) + area(b)).sub_(overlap).clamp_(min=1e-9)
