"""How a whole torchvision model differs from the stock one that its tensors and settings describe."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import Conv2dNormActivation

from deploy_rcnn.config import ModelConfig
from deploy_rcnn.importers.module_tree import attributes, children, class_name, is_hooked

ALIKE = (  # classes that compute the same at inference
    {
        "torch.nn.modules.batchnorm.BatchNorm2d",
        "torch.nn.modules.batchnorm.SyncBatchNorm",
        "torchvision.ops.misc.FrozenBatchNorm2d",
    },
    {
        "torchvision.models.detection.faster_rcnn.FasterRCNN",
        "torchvision.models.detection.mask_rcnn.MaskRCNN",
        "torchvision.models.detection.keypoint_rcnn.KeypointRCNN",
    },
    {
        "torchvision.ops.misc.Conv2dNormActivation",
        "torchvision.ops.misc.ConvNormActivation",
        "torch.nn.modules.container.Sequential",
    },
)
# Every other public attribute must be the stock model's, so one that a later torchvision adds is compared too.
NOT_COMPARED = {
    # read into the config or the weights
    *("image_mean", "image_std", "min_size", "max_size", "sizes", "aspect_ratios", "featmap_names", "eps"),
    *("canonical_scale", "canonical_level", "sampling_ratio", "scales", "map_levels"),
    # shown by the tensors
    *("in_channels", "out_channels", "in_features", "out_features", "num_features", "affine"),
    # of no effect on the boxes at inference
    *("training", "inplace", "momentum", "track_running_stats", "proposal_matcher", "fg_bg_sampler", "box_similarity"),
    *(f"{kind}_{part}" for kind in ("mask", "keypoint") for part in ("roi_pool", "head", "predictor")),
}
CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


@dataclass(frozen=True)
class Difference:
    text: str
    own_code: bool = False  # only running it can tell whether it changes anything


def differences(theirs: Any, stock: Any, path: str = "") -> Iterator[Difference]:
    """`stock` is a module, or an object that one holds."""
    name = path or "the model"
    if class_name(theirs) == "torch.nn.modules.conv.Conv2d":
        stock = _bare_convolution(theirs, stock, path)
    found, expected = class_name(theirs), class_name(stock)
    if found != expected and not any({found, expected} <= alike for alike in ALIKE):
        own_code = found.partition(".")[0] not in ("torch", "torchvision", "builtins")
        short = [x if own_code else x.rpartition(".")[2] for x in (found, expected)]
        yield Difference(f"{name} is {short[0]}, not {short[1]}", own_code)
        if not own_code:
            return
    if is_hooked(theirs):
        yield Difference(f"{name} has a forward hook", own_code=True)
    held = attributes(theirs) | children(theirs)
    prefix = f"{path}." if path else ""
    for key in held:
        if callable(getattr(type(stock), key, None)):
            yield Difference(f"{prefix}{key} is overridden", own_code=True)
    for key, value in attributes(stock).items():
        if key in held and key not in NOT_COMPARED and not key.startswith("_"):
            yield from _compare_values(held[key], value, prefix + key)

    own, usual = children(theirs), children(stock)
    if isinstance(stock, CONTAINERS) and list(own) != list(usual):
        yield Difference(f"{name} holds the modules {', '.join(own) or 'none'}, not {', '.join(usual)}")
        return
    for key, child in usual.items():
        if key in own:
            yield from differences(own[key], child, prefix + key)
        else:
            yield Difference(f"{prefix}{key} is no module", own_code=callable(held.get(key)))


def _bare_convolution(theirs: Any, stock: Any, path: str) -> Any:
    """Before 0.13, torchvision had no Sequential around the pyramid's convolutions, nor around the RPN's."""
    if isinstance(stock, Conv2dNormActivation) and len(stock) == 1:
        return stock[0]
    # The RPN's forward then applied the ReLU. It no longer does, so this holds only for a file from before PyTorch 2.
    if path == "rpn.head.conv" and "_forward_hooks_with_kwargs" not in attributes(theirs):
        return stock[0][0]
    return stock


def _compare_values(found: Any, expected: Any, path: str) -> Iterator[Difference]:
    if attributes(expected) and not callable(expected):  # a box coder
        yield from differences(found, expected, path)
    elif path.endswith(".cell_anchors"):  # which the model uses, whatever its `sizes` have been changed to since
        if found is not None and not (len(found) == len(expected) and all(map(_same_tensor, found, expected))):
            yield Difference(f"{path} are not those of its sizes and aspect_ratios")
    elif _plain(found) != _plain(expected):
        shown = type(found).__name__ if attributes(found) else repr(found)
        yield Difference(f"{path} is {shown}, not {expected!r}")


def _same_tensor(found: Tensor, expected: Tensor) -> bool:
    return torch.equal(found.cpu().float(), expected)


def _plain(value: Any) -> Any:
    """PyTorch takes 2, (2, 2) and [2, 2] for the same."""
    if isinstance(value, list | tuple) and value:
        return value[0] if all(x == value[0] for x in value) else tuple(value)
    return value


def remembered_levels(pool: Any, config: ModelConfig) -> Iterator[Difference]:
    """MultiScaleRoIAlign works out its levels from the first image that it sees, and keeps them."""
    scales, mapper = (attributes(pool).get(name) for name in ("scales", "map_levels"))
    if scales is None or mapper is None:
        return
    expected = [1 / stride for stride in config.strides]
    if list(scales) != expected:
        yield Difference(f"roi_heads.box_roi_pool.scales is {scales}, not {expected}")
    if mapper.s0 * 2 ** (4 - mapper.lvl0) != config.canonical_size:
        yield Difference("roi_heads.box_roi_pool.map_levels is not that of its canonical_scale and canonical_level")
