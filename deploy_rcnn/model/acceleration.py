"""The same model, with the work that does not depend on the pixels done once."""

import copy
from functools import lru_cache
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.model.fusion import FusedConvolution, fused
from deploy_rcnn.model.pyramid import FeaturePyramid
from deploy_rcnn.ops.anchors import AnchorGenerator, Anchors

M = TypeVar("M", bound=nn.Module)

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
LARGE_MAP = 2**21  # values


class _RememberedAnchors(nn.Module):
    """Making them takes dozens of launches, and a copy from the host, which a CUDA graph cannot hold."""

    def __init__(self, generator: AnchorGenerator) -> None:
        super().__init__()
        self._make = lru_cache(16)(generator)

    def forward(self, *sizes: Any) -> Anchors:
        return self._make(*sizes)


class _PlanarWhenLarge(nn.Module):
    """On a CPU, a 3x3 convolution's weight gradient takes nearly three times as long over a large channel-last map."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer: Any = layer

    def forward(self, features: Tensor) -> Tensor:
        if not features.is_cpu or features.dtype != torch.float32 or features.numel() < LARGE_MAP:
            return self.layer(features)
        planar = F.conv2d(features.contiguous(), self.layer.weight.contiguous(), self.layer.bias, padding=1)
        return planar.contiguous(memory_format=torch.channels_last)


def _with(module: M, **children: nn.Module) -> M:
    twin = copy.copy(module)
    twin._modules = {**module._modules, **children}
    return twin


def accelerated(model: FasterRCNN) -> FasterRCNN:
    """A view of a model that is on its device, with the same parameters: training one trains the other."""
    pyramid, rpn, head = model.pyramid, model.rpn, model.box_head
    if model.training and isinstance(pyramid, FeaturePyramid):
        pyramid = _with(pyramid, outputs=nn.ModuleList(map(_PlanarWhenLarge, pyramid.outputs)))
    return _with(
        model,
        backbone=model.backbone if model.backbone.training else fused(model.backbone),
        pyramid=pyramid,
        rpn=_with(rpn, trunk=fused(rpn.trunk), anchors=_RememberedAnchors(rpn.anchors)),
        box_head=_with(head, convolutions=fused(head.convolutions)),
    )


def for_inference(model: FasterRCNN, device: torch.device, precision: str) -> FasterRCNN:
    """A copy with its norms folded and its layers in `precision`. Anchors and pixel statistics stay FP32."""
    model = copy.deepcopy(model).eval().requires_grad_(False).to(device)
    for path, layer in model.named_modules():
        layer.path = path  # fusing moves it, and parity names it
    result = accelerated(model)
    for layer in list(result.modules()):
        if isinstance(layer, FusedConvolution):
            layer.settle()
    for part in result.children():
        part.to(dtype=DTYPES[precision], memory_format=torch.channels_last)  # type: ignore[call-overload]
    return result.requires_grad_(False)
