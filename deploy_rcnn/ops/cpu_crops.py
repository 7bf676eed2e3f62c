"""ROIAlign on a CPU, as weighted sums of channel-last cells."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class _WeightedRows(torch.autograd.Function):
    """The gradient is the same kind of sum, by cell instead of by bin. PyTorch's own takes four times as long."""

    @staticmethod
    def forward(context: Any, table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        context.save_for_backward(rows, weights)
        context.cells = len(table)
        return F.embedding_bag(rows, table.detach(), per_sample_weights=weights, mode="sum")

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights = context.saved_tensors
        cells, order = rows.flatten().sort(stable=True)
        starts = torch.searchsorted(cells, torch.arange(context.cells, dtype=cells.dtype))
        bins = order // rows.shape[1]
        weights = weights.flatten()[order]
        return F.embedding_bag(bins, gradient.contiguous(), starts, per_sample_weights=weights, mode="sum"), None, None


def sum_crops(
    features: list[Tensor], boxes: Tensor, levels: Tensor, strides: list[int], size: int, samples: int, aligned: bool
) -> Tensor:
    """[B, R, P, P, F], for a fixed number of `samples` a bin side. `levels` is [B, R]."""
    table = torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in features], 1)  # [B, cells, F]
    grids = torch.tensor([level.shape[2:][::-1] for level in features])  # width first, as in a box
    starts = (grids.prod(1).cumsum(0) - grids.prod(1))[levels] + torch.arange(len(boxes))[:, None] * table.shape[1]
    cells = grids[levels][..., None]  # [B, R, axis, 1]

    scaled = boxes * (1 / torch.tensor(strides))[levels, None] - 0.5 * aligned
    length = (scaled[..., 2:] - scaled[..., :2]).clamp(min=0 if aligned else 1)[..., None] / size
    position = scaled[..., :2, None] + (torch.arange(size * samples) + 0.5) * (length / samples)  # [B, R, axis, P x S]
    counts = ((position >= -1) & (position <= cells)) / samples
    position = position.nan_to_num().clamp(min=0).minimum(cells - 1)
    low = position.int()
    shape = (*boxes.shape[:2], 2, size, 2 * samples)
    x, y = torch.stack([low, (low + 1).minimum(cells.int() - 1)], -1).view(shape).unbind(2)
    shares = torch.stack([1 - (position - low), position - low], -1) * counts[..., None]
    x_weights, y_weights = shares.view(shape).unbind(2)

    def down(taps: Tensor) -> Tensor:
        return taps.repeat_interleave(2 * samples, -1)[:, :, :, None].expand(-1, -1, -1, size, -1)

    def across(taps: Tensor) -> Tensor:
        return taps.repeat(1, 1, 1, 2 * samples)[:, :, None]

    rows = down((starts[..., None, None] + y * cells[:, :, :1]).int()) + across(x)  # [B, R, P, P, taps]
    weights = down(y_weights) * across(x_weights)
    crops = _WeightedRows.apply(table.flatten(0, 1).float(), rows.flatten(0, 3), weights.flatten(0, 3))
    return crops.view(*rows.shape[:4], -1).to(table.dtype)
