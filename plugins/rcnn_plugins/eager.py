"""Launching the plugins' kernels on PyTorch tensors: `nms.batched_nms(eager.run, boxes, scores, ...)`."""

from collections.abc import Sequence
from typing import Any

import torch

from rcnn_plugins.plugin import COMPILE_OPTIONS, Launch, Plugin, Spec

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "i32": torch.int32}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def specs(tensors: Sequence[torch.Tensor]) -> list[Spec]:
    return [Spec(x.shape, _NAMES[x.dtype]) for x in tensors]


def run(plugin: Plugin, *inputs: torch.Tensor, **settings: Any) -> list[torch.Tensor]:
    plan = plugin.plan(*specs(inputs), **settings)
    outputs = [inputs[0].new_empty(spec.shape, dtype=_DTYPES[spec.dtype]) for spec in plan.outputs]
    launch(plugin, plan, inputs, outputs)
    return outputs


def run_backward(gradient: torch.Tensor, plugin: Plugin, *inputs: torch.Tensor, **settings: Any) -> list[torch.Tensor]:
    """For a kernel that is linear in its channel-last inputs: add to them, in place, its output's `gradient`.

    A kernel that has no such inputs runs as it does going forward.
    """
    if not plugin.channel_last:
        return run(plugin, *inputs, **settings)
    launch(plugin, plugin.plan(*specs(inputs), **settings, backward=True), inputs, [gradient.contiguous()])
    return []


def launch(plugin: Plugin, plan: Launch, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
    packed = [(x.permute(0, 2, 3, 1) if i < plugin.channel_last else x).contiguous() for i, x in enumerate(inputs)]
    with torch.cuda.device_of(inputs[0]):
        plugin.kernel[plan.grid](
            *packed, *plan.scalars, *outputs, **plan.constants, num_warps=plan.warps, **COMPILE_OPTIONS
        )
