"""Another framework's tensors, read under our names, with an account of which were used."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor

from deploy_rcnn.config import ModelConfig, ResNetLayout
from deploy_rcnn.errors import UserError

NameTable = Mapping[str, str | Callable[..., str]]
"""From a pattern for the start of one of our names to theirs. A function is given the pattern's groups, as ints."""

OUR_EPS = 1e-5
STATISTICS = ("weight", "bias", "running_mean", "running_var")
BOOKKEEPING = re.compile(r"(.*\.)?(ema_\w+|n_averaged|total_ops|total_params)|steps")  # of averaging and of profilers


def listed(names: Iterable[str], most: int = 8) -> str:
    names = sorted(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


@dataclass
class Weights:
    source: str | os.PathLike
    tensors: dict[str, Tensor]  # under their names
    table: NameTable
    used: set[str] = field(default_factory=set)

    def theirs(self, ours: str) -> str:
        for pattern, replacement in self.table.items():
            if found := re.match(pattern + r"(?=\.|$)", ours):
                start = replacement(*map(int, found.groups())) if callable(replacement) else found.expand(replacement)
                return start + ours[found.end() :]
        return ours

    def has(self, ours: str) -> bool:
        """Whether there is such a tensor, or a module of that name with any."""
        name = self.theirs(ours)
        return name in self.tensors or any(other.startswith(name + ".") for other in self.tensors)

    def count(self, template: str, step: int = 1) -> int:
        """How many of the modules `template.format(0)`, `template.format(step)`, ... there are."""
        return next(number for number in count() if not self.has(template.format(number * step)))

    def __getitem__(self, ours: str) -> Tensor:
        name = self.theirs(ours)
        if name not in self.tensors:
            raise UserError(f"{self.source} lacks the tensor {name}.")
        self.used.add(name)
        return self.tensors[name]

    def leave_out_heads(self, pattern: str, boxes_only: bool) -> list[str]:
        """Drop a mask or keypoint head, if the user has agreed to. Returns a remark if it did."""
        extra = {name for name in self.tensors if re.match(pattern, name)}
        kinds = " and ".join(kind for kind in ("mask", "keypoint") if any(kind in name for name in extra))
        if extra and not boxes_only:
            raise UserError(f"{self.source} has a {kinds} head, which is not supported. --boxes-only takes the rest.")
        self.used |= extra
        return [f"the {kinds} head is left out"] if extra else []

    def check_all_used(self) -> None:
        unused = {name for name in self.tensors.keys() - self.used if not BOOKKEEPING.fullmatch(name)}
        if left := {name for name in unused if not name.endswith("num_batches_tracked")}:
            raise UserError(f"{self.source} has tensors that no supported Faster R-CNN has: {listed(left)}.")


@dataclass(frozen=True)
class Foreign:
    """What an importer makes of a file. The tensors are still in their own framework's conventions."""

    framework: str
    weights: Weights
    config: ModelConfig  # with the pixel statistics in RGB order
    classes: tuple[str, ...] | None  # None where the file does not name them
    remarks: list[str]  # all that was assumed, or left out
    bgr: bool = False
    background_first: bool = False  # and it has box outputs of its own
    anchors_by_size: bool = False  # a cell's anchors run through the ratios for each size, not the other way round
    eps: Callable[[str], float] = lambda their_module: OUR_EPS


def layer_settings(weights: Weights, **resnet: Any) -> dict[str, Any]:
    """The fields of `ModelConfig` that the tensors' names and shapes decide."""
    residual = weights.has("box_head.convolutions.0.conv1")
    pyramid = weights.has("pyramid.laterals.0")
    linear = 0 if residual else weights.count("box_head.trunk.{}", 2)
    settings: dict[str, Any] = {
        "pyramid": pyramid,
        "pyramid_width": weights["rpn.trunk.0.weight"].shape[1],
        "rpn_convolutions": weights.count("rpn.trunk.{}", 2),
        "residual_head": residual,
        "head_convolutions": 0 if residual else weights.count("box_head.convolutions.{}", 2),
        "head_linear_layers": linear,
        "head_width": weights["box_head.logits.weight"].shape[1],
    }
    if weights.has("backbone.layer1"):
        first, second, third = (weights.count(f"backbone.layer{stage}.{{}}") for stage in (1, 2, 3))
        last = weights.count("box_head.convolutions.{}" if residual else "backbone.layer4.{}") or 1
        bottleneck = weights.has("backbone.layer1.0.bn3") or weights.has("backbone.layer1.0.conv3")
        channels, group_width = weights["backbone.layer1.0.conv2.weight"].shape[:2]
        layout = ResNetLayout((first, second, third, last), channels // group_width, group_width, **resnet)
        settings |= {"backbone": "resnet50" if bottleneck else "resnet18", "resnet": layout}
    return settings


def convert(foreign: Foreign, expected: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Our state dict. `expected` gives its names and shapes."""
    weights = foreign.weights
    state = {}
    for module in dict.fromkeys(name.rpartition(".")[0] for name in expected):
        if f"{module}.running_var" in expected:
            tensors = _batch_norm(foreign, module) | {"num_batches_tracked": torch.tensor(0)}
        elif f"{module}.bias" in expected and weights.has(f"{module}.norm"):
            tensors = _folded(foreign, module)
        else:
            tensors = {
                kind: weights[f"{module}.{kind}"] for kind in ("weight", "bias") if f"{module}.{kind}" in expected
            }
        for kind, tensor in tensors.items():
            name = f"{module}.{kind}"
            state[name] = _rearranged(foreign, name, tensor, expected[name].shape)
    weights.check_all_used()
    return state


def _batch_norm(foreign: Foreign, module: str) -> dict[str, Tensor]:
    """With their eps folded into the scale, so that ours gives the same."""
    tensors = {kind: foreign.weights[f"{module}.{kind}"].double() for kind in STATISTICS}
    variance = tensors["running_var"]
    eps = foreign.eps(foreign.weights.theirs(module))
    return tensors | {"weight": tensors["weight"] * ((variance + OUR_EPS) / (variance + eps)).sqrt()}


def _folded(foreign: Foreign, module: str) -> dict[str, Tensor]:
    """A convolution and the batch norm after it, as one convolution."""
    weights = foreign.weights
    if not weights.has(f"{module}.norm.running_var"):
        name = weights.theirs(f"{module}.norm")
        raise UserError(f"{weights.source} lacks the tensor {name}.running_var. Group norm is not supported.")
    norm = _batch_norm(foreign, f"{module}.norm")
    scale = norm["weight"] / (norm["running_var"] + OUR_EPS).sqrt()
    bias = weights[f"{module}.bias"] if weights.has(f"{module}.bias") else 0
    return {
        "weight": weights[f"{module}.weight"] * scale[:, None, None, None],
        "bias": norm["bias"] + (bias - norm["running_mean"]) * scale,
    }


def _rearranged(foreign: Foreign, name: str, tensor: Tensor, shape: torch.Size) -> Tensor:
    config = foreign.config
    module = name.rpartition(".")[0]
    stored = list(tensor.shape)
    if module == "box_head.deltas" and len(tensor) == 4:  # one box for all classes
        tensor = torch.cat([tensor] * (shape[0] // 4))
    elif module == "box_head.deltas" and foreign.background_first:
        tensor = tensor[4:]
    if tensor.shape != shape:
        their_name = foreign.weights.theirs(name)
        raise UserError(f"{foreign.weights.source}: {their_name} has the shape {stored}, where {list(shape)} fits.")

    if module == "box_head.logits" and foreign.background_first:
        return tensor.roll(-1, 0)
    if name == "backbone.conv1.weight" and foreign.bgr:
        return tensor.flip(1)
    if module in ("rpn.objectness", "rpn.deltas") and foreign.anchors_by_size:
        by_size = tensor.unflatten(0, (len(config.anchor_sizes[0]), len(config.anchor_ratios), -1))
        return by_size.transpose(0, 1).flatten(0, 2)
    if name == "box_head.trunk.0.weight":  # our crops are channel last
        return tensor.unflatten(1, (config.pyramid_width, -1)).transpose(1, 2).flatten(1)
    return tensor
