"""The feature pyramid."""

import torch.nn.functional as F
from torch import Tensor, nn

from deploy_rcnn.config import ModelConfig


class FeaturePyramid(nn.Module):
    def __init__(self, channels: list[int], config: ModelConfig) -> None:
        super().__init__()
        width = config.pyramid_width
        self.laterals = nn.ModuleList(nn.Conv2d(depth, width, 1) for depth in channels)
        self.outputs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in channels)
        self.strides = config.strides
        self.extra_levels = len(config.anchor_sizes) - len(channels)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                nn.init.kaiming_uniform_(layer.weight, a=1)
                nn.init.zeros_(layer.bias)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        """From the backbone's maps to [B, F, h, w] for each level. Both lists go from fine to coarse."""
        merged = [lateral(features) for lateral, features in zip(self.laterals, maps, strict=True)]
        for level in reversed(range(len(merged) - 1)):
            coarse = merged[level + 1]
            ratio = self.strides[level + 1] / self.strides[level]
            merged[level] = merged[level] + (F.interpolate(coarse, scale_factor=ratio) if ratio > 1 else coarse)
        pyramid = [output(features) for output, features in zip(self.outputs, merged, strict=True)]
        for _ in range(self.extra_levels):
            pyramid.append(F.max_pool2d(pyramid[-1], kernel_size=1, stride=2))
        return pyramid
