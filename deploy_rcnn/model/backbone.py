"""The backbone, from timm, and the feature pyramid on top of it."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deploy_rcnn.config import ModelConfig
from deploy_rcnn.errors import UserError


def make_backbone(name: str, strides: tuple[int, ...], pretrained: bool) -> Any:
    """A timm model that returns its last feature map at each of `strides`."""
    _settings(name)
    try:
        with torch.device("meta"):
            offered = timm.create_model(name, features_only=True).feature_info.reduction()  # type: ignore
    except RuntimeError as error:
        raise UserError(f"The timm model '{name}' cannot be a backbone: {error}") from error
    index = {stride: position for position, stride in enumerate(offered)}
    if not set(strides) <= set(index):
        raise UserError(f"'{name}' has feature maps at strides {offered}, and the pyramid needs {list(strides)}.")
    try:
        return timm.create_model(name, pretrained, features_only=True, out_indices=[index[s] for s in strides])
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"Cannot get the ImageNet weights of '{name}' from huggingface.co: {error} "
            "With no network, copy them into the Hugging Face cache, or train `--model tiny` from scratch."
        ) from error


def prepare_fine_tuning(backbone: nn.Module) -> None:
    """Fix the batch statistics, which a few images would estimate badly, and the layers before the first stride-8 map.

    Those layers find edges and textures, which ImageNet has taught them, and their large maps cost the most to train.
    """
    ran: list[tuple[nn.Module, Any]] = []
    layers = [module for module in backbone.modules() if list(module.parameters(recurse=False))]
    hooks = [layer.register_forward_hook(lambda module, _, output: ran.append((module, output))) for layer in layers]
    rows, columns = 20, 28  # no count of channels is likely to be mistaken for both
    with torch.no_grad():
        backbone.eval()(next(backbone.parameters()).new_zeros(1, 3, 8 * rows, 8 * columns))
    for hook in hooks:
        hook.remove()
    for layer, output in ran:
        if {rows, columns} <= set(getattr(output, "shape", ())):
            break
        for parameter in layer.parameters(recurse=False):
            parameter.requires_grad = False


def with_backbone(config: ModelConfig, name: str) -> ModelConfig:
    """`config` on another timm model, with the pixel statistics that that one was trained with."""
    settings = _settings(name)
    mean, std = (tuple(255 * value for value in values) for values in (settings.mean, settings.std))
    return replace(config, backbone=name, pixel_mean=mean, pixel_std=std)


def _settings(name: str) -> Any:
    """Also keeps a checkpoint from naming a hub repository or a folder."""
    with suppress(RuntimeError):  # an unknown tag after the dot
        if timm.is_model(name):
            return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    raise UserError(f"timm has no model named '{name}'. `timm.list_models(pretrained=True)` gives the names.")


class FeaturePyramid(nn.Module):
    def __init__(self, channels: list[int], config: ModelConfig) -> None:
        super().__init__()
        width = config.pyramid_width
        self.laterals = nn.ModuleList(nn.Conv2d(depth, width, 1) for depth in channels)
        self.outputs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in channels)
        self.extra_levels = len(config.anchor_sizes) - len(channels)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                nn.init.kaiming_uniform_(layer.weight, a=1)
                nn.init.zeros_(layer.bias)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        """From the backbone's maps to [B, F, h, w] for each level. Both lists go from fine to coarse."""
        merged = [lateral(features) for lateral, features in zip(self.laterals, maps, strict=True)]
        for level in reversed(range(len(merged) - 1)):
            merged[level] = merged[level] + F.interpolate(merged[level + 1], scale_factor=2.0)
        pyramid = [output(features) for output, features in zip(self.outputs, merged, strict=True)]
        for _ in range(self.extra_levels):
            pyramid.append(F.max_pool2d(pyramid[-1], kernel_size=1, stride=2))
        return pyramid
