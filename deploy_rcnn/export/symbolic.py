"""Each of the three detection ops as one ONNX node, whose attributes are the op's arguments that are not tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from deploy_rcnn import contract
from deploy_rcnn.ops.nms import batched_nms
from deploy_rcnn.ops.proposals import select_proposals
from deploy_rcnn.ops.roi_align import roi_align, roi_pool

OP_TYPES = {
    select_proposals: contract.SELECT_PROPOSALS,
    batched_nms: contract.BATCHED_NMS,
    roi_align: contract.ROI_ALIGN,
    roi_pool: contract.ROI_POOL,
}


class OpsAsNodes(TorchFunctionMode):
    """Swaps the ops while the model is traced. To swap them afterwards, PyTorch would trace it again."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for op, op_type in OP_TYPES.items():
            if function is op._opoverload:
                return _node(op, op_type, args)
        return function(*args, **kwargs or {})


def _node(op: Any, op_type: str, arguments: Sequence[Any]) -> Any:
    inputs, attributes = [], {}
    for parameter, value in zip(op._opoverload._schema.arguments, arguments, strict=True):
        if "Tensor" in str(parameter.type):
            inputs += value if isinstance(value, list) else [value]
        else:
            attributes[parameter.name] = float(value) if str(parameter.type) == "float" else value
    like = op._abstract_fn(*arguments)
    name = f"{contract.OP_DOMAIN}::{op_type}"
    if isinstance(like, torch.Tensor):
        return torch.onnx.ops.symbolic(name, inputs, attributes, dtype=like.dtype, shape=like.shape, version=1)
    dtypes, shapes = [x.dtype for x in like], [x.shape for x in like]
    return tuple(torch.onnx.ops.symbolic_multi_out(name, inputs, attributes, dtypes=dtypes, shapes=shapes, version=1))
