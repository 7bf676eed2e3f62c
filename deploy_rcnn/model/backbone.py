"""The backbone: any timm model that has feature maps."""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import Any

import timm
import torch
import torchvision
from torch import Tensor, nn

from deploy_rcnn.config import TORCHVISION_MOBILENET, ModelConfig, ResNetLayout
from deploy_rcnn.errors import UserError


def make_backbone(config: ModelConfig, pretrained: bool) -> tuple[nn.Module, list[int]]:
    """A module that returns a feature map for each of the config's strides, and their numbers of channels."""
    if config.backbone == TORCHVISION_MOBILENET:
        return _TorchvisionMobileNet(), [160, 960]
    strides = config.strides
    if config.resnet and (config.resnet.dilated or config.resnet.output_stride < 32):
        strides = (4, 8, 16, 32)[-len(strides) :]  # the last stages, by the strides that they would have had
    backbone = _from_timm(config, strides, pretrained)
    return backbone, backbone.feature_info.channels()


def last_stage(config: ModelConfig, pretrained: bool) -> tuple[nn.Module, int]:
    """The stage of a ResNet that C4 runs on the crops, and its number of channels."""
    whole = _from_timm(config, (32,), pretrained)
    if not hasattr(whole, "layer4"):
        raise UserError(f"The box head of a C4 model is a ResNet's last stage, and '{config.backbone}' is no ResNet.")
    return whole.layer4, whole.feature_info.channels()[0]


def _from_timm(config: ModelConfig, strides: tuple[int, ...], pretrained: bool) -> Any:
    name, layout = config.backbone, config.resnet
    shape = {"features_only": True, **_any_size(name)}
    if layout:
        shape |= {"layers": layout.blocks, "cardinality": layout.groups, "base_width": layout.group_width}
    try:
        with torch.device("meta"):
            offered = timm.create_model(name, **shape).feature_info.reduction()  # type: ignore
    except RuntimeError as error:
        raise UserError(f"The timm model '{name}' cannot be a backbone: {error}") from error
    index = {stride: position for position, stride in enumerate(offered)}
    if not set(strides) <= set(index):
        raise UserError(f"'{name}' has feature maps at strides {offered}, and the pyramid needs {list(strides)}.")
    try:
        backbone = timm.create_model(name, pretrained, out_indices=[index[stride] for stride in strides], **shape)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"Cannot get the ImageNet weights of '{name}' from huggingface.co: {error} "
            "With no network, copy them into the Hugging Face cache, or train `--model tiny` from scratch."
        ) from error
    if layout:
        _move_strides(backbone, layout)
    return _ChannelsFirst(backbone) if getattr(backbone, "output_fmt", None) == "NHWC" else backbone


def exports_at_one_size(config: ModelConfig) -> bool:
    """Swin pads and masks its windows by the input's size, which takes PyTorch far too long to trace with symbols."""
    return config.backbone != TORCHVISION_MOBILENET and bool(_any_size(config.backbone))


@cache
def _any_size(name: str) -> dict[str, Any]:
    """The options under which a timm model takes other inputs than the one that it was trained on, as Swin can."""
    if not _settings(name).fixed_input_size:
        return {}
    options = {"strict_img_size": False}
    for tried in (options, {}):
        # A model says no with an unknown keyword, an assertion, or shapes that do not fit.
        with suppress(TypeError, AssertionError, RuntimeError, ValueError), torch.device("meta"):
            timm.create_model(name, features_only=True, **tried).eval()(torch.zeros(1, 3, 5 * 32, 11 * 32))  # type: ignore[arg-type]
            return tried
    raise UserError(
        f"The timm model '{name}' cannot be a backbone: it gives no feature maps for inputs of other sizes than "
        "{}x{}, and training varies the size. Take a Swin, a ConvNeXt or a ResNet.".format(
            *_settings(name).input_size[1:]
        )
    )


class _ChannelsFirst(nn.Module):
    """For a timm model whose feature maps are [B, h, w, C]."""

    def __init__(self, body: Any) -> None:
        super().__init__()
        self.body = body
        self.feature_info = body.feature_info

    def forward(self, pixels: Tensor) -> list[Tensor]:
        return [features.permute(0, 3, 1, 2) for features in self.body(pixels)]


def _move_strides(resnet: Any, layout: ResNetLayout) -> None:
    for block in resnet.modules():
        if layout.stride_in_1x1 and isinstance(block, timm.models.resnet.Bottleneck):
            block.conv1.stride = block.conv2.stride
            block.conv2.stride = (1, 1)
    for layer in resnet.layer4.modules() if layout.dilated else ():
        if isinstance(layer, nn.Conv2d):
            layer.stride = (1, 1)
            if layer.kernel_size == (3, 3):
                layer.dilation = layer.padding = (2, 2)
    dilation = 1
    for name in {8: ("layer3", "layer4"), 16: ("layer4",), 32: ()}[layout.output_stride]:
        stage = getattr(resnet, name)
        stage[0].conv2.stride = stage[0].downsample[0].stride = (1, 1)
        stage[0].conv2.dilation = stage[0].conv2.padding = (dilation, dilation)
        dilation *= 2
        for block in stage[1:]:
            block.conv2.dilation = block.conv2.padding = (dilation, dilation)


class _TorchvisionMobileNet(nn.Sequential):
    """torchvision's detector takes the first and the last of MobileNetV3's maps at stride 32."""

    def __init__(self) -> None:
        super().__init__(*torchvision.models.mobilenet_v3_large(norm_layer=nn.BatchNorm2d).features)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        maps = list(accumulate(self, lambda features, layer: layer(features), initial=pixels))[1:]
        return [maps[13], maps[16]]


def prepare_fine_tuning(backbone: nn.Module, *stages: nn.Module) -> None:
    """Fix the norms' statistics and scales, which a few images would estimate badly, and the layers before stride 8.

    Those layers find edges and textures, which ImageNet has taught them, and their large maps cost the most to train.
    `stages` are parts of the backbone that run elsewhere, as C4's last one does.
    """
    for norm in (x for part in (backbone, *stages) for x in part.eval().modules() if isinstance(x, nn.BatchNorm2d)):
        if norm.affine:
            norm.weight.requires_grad = False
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
