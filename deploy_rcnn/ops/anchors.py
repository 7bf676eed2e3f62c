"""Anchors: the same few boxes, repeated at every cell of a feature map."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def cell_anchors(sizes: Sequence[float], ratios: Sequence[float]) -> Tensor:
    """[ratios x sizes, 4]: boxes centred on the origin, of area size² and height / width = ratio."""
    halves = [(size / math.sqrt(ratio) / 2, size * math.sqrt(ratio) / 2) for ratio in ratios for size in sizes]
    return torch.tensor([(-x, -y, x, y) for x, y in halves])


def grid_anchors(cell: Tensor, grid: Sequence[int], stride: Sequence[int]) -> Tensor:
    """[rows x columns x len(cell), 4]: `cell` at the top left corner of each cell. Pairs are vertical first."""
    y, x = ((torch.arange(cells, device=cell.device) * step).float() for cells, step in zip(grid, stride, strict=True))
    along_x = cell.new_tensor([1, 0, 1, 0])
    return (y[:, None, None, None] * (1 - along_x) + (x[:, None, None] * along_x + cell)).reshape(-1, 4)
