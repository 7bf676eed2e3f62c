"""Launching the plugins' kernels on PyTorch tensors: `nms.batched_nms(eager.run, boxes, scores, ...)`."""

from typing import Any

import torch

from rcnn_plugins.plugin import COMPILE_OPTIONS, Plugin, Spec

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "i32": torch.int32}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def run(plugin: Plugin, *inputs: torch.Tensor, **settings: Any) -> list[torch.Tensor]:
    launch = plugin.plan(*(Spec(x.shape, _NAMES[x.dtype]) for x in inputs), **settings)
    packed = [(x.permute(0, 2, 3, 1) if i < plugin.channel_last else x).contiguous() for i, x in enumerate(inputs)]
    outputs = [inputs[0].new_empty(spec.shape, dtype=_DTYPES[spec.dtype]) for spec in launch.outputs]
    plugin.kernel[launch.grid](
        *packed, *launch.scalars, *outputs, **launch.constants, num_warps=launch.warps, **COMPILE_OPTIONS
    )
    return outputs
