"""Anchors: the same few boxes, repeated at every cell of a feature map."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from deploy_rcnn.config import ModelConfig


class Anchors(NamedTuple):
    boxes: Tensor  # [A, 4], in the order level, row, column, ratio, size
    level_starts: Tensor  # int32 [L + 1]: where each level begins, then A


def cell_anchors(sizes: Sequence[float], ratios: Sequence[float]) -> Tensor:
    """[ratios x sizes, 4]: boxes centred on the origin, of area size² and height / width = ratio."""
    halves = [(size / math.sqrt(ratio) / 2, size * math.sqrt(ratio) / 2) for ratio in ratios for size in sizes]
    return torch.tensor([(-x, -y, x, y) for x, y in halves])


def grid_anchors(cell: Tensor, grid: Sequence[int], stride: Sequence[int]) -> Tensor:
    """[rows x columns x len(cell), 4]: `cell` at the top left corner of each cell. Pairs are vertical first."""
    y, x = ((torch.arange(cells, device=cell.device) * step).float() for cells, step in zip(grid, stride, strict=True))
    along_x = cell.new_tensor([1, 0, 1, 0])
    return (y[:, None, None, None] * (1 - along_x) + (x[:, None, None] * along_x + cell)).reshape(-1, 4)


class AnchorGenerator(nn.Module):
    cells: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        cells = torch.stack([cell_anchors(sizes, config.anchor_ratios) for sizes in config.anchor_sizes])
        self.register_buffer("cells", cells.round() if config.torchvision_anchors else cells, persistent=False)

    def forward(self, grids: Sequence[Sequence[int]], input_size: Sequence[int]) -> Anchors:
        """`grids` holds each level's rows and columns."""
        levels = []
        for level, grid in enumerate(grids):
            if self.config.torchvision_anchors:
                stride = [pixels // cells for pixels, cells in zip(input_size, grid, strict=True)]
            else:
                stride = [self.config.strides[0] * 2**level] * 2
            levels.append(grid_anchors(self.cells[level], grid, stride))
        starts = torch.tensor([0, *accumulate(level.shape[0] for level in levels)], dtype=torch.int32)
        return Anchors(torch.cat(levels), starts.to(self.cells.device))
