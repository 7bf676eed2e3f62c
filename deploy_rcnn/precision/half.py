"""FP16 for the dense layers. Box coordinates, IoU and scores stay FP32."""

from copy import deepcopy

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from deploy_rcnn import contract
from deploy_rcnn.graph.nodes import add_functions
from deploy_rcnn.runtime.onnx_graph import cast, layers, set_nodes, tensor_types

ENDS = (contract.OBJECTNESS, contract.DELTAS, contract.CLASS_LOGITS, contract.BOX_DELTAS)
_SUFFIX = "_fp16"  # of a tensor that has both forms


def in_fp32(name: str) -> str:
    """What a tensor of an FP16 model is called in the FP32 one."""
    return name.removesuffix(_SUFFIX)


def dense_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """The layers, and all that works on their FP32 results before those become one of `ENDS`."""
    types = tensor_types(model)
    weighted = {node.output[0] for own in layers(model).values() for node in own}
    reached = set()
    found = []
    for node in model.graph.node:
        if node.output[0] in weighted or any(name in reached for name in node.input):
            found.append(node)
            reached |= {name for name in node.output if types.get(name) == TensorProto.FLOAT and name not in ENDS}
    return found


class _Rewrite:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.graph = model.graph
        self.floats = {name for name, kind in tensor_types(model).items() if kind == TensorProto.FLOAT}
        self.weights = {tensor.name: tensor for tensor in model.graph.initializer}
        self.layer_weights = {node.input[1] for node, *_ in layers(model).values()}
        self.halves: dict[str, str] = {}  # an FP32 tensor's name, to that of its FP16 form
        self.nodes: list[onnx.NodeProto] = []

    def declare(self, name: str, like: str) -> None:
        info = self.graph.value_info.add()
        info.CopyFrom(next(other for other in self.graph.value_info if other.name == like))
        info.name = name
        info.type.tensor_type.elem_type = TensorProto.FLOAT16

    def in_fp16(self, name: str) -> str:
        """A layer's weight keeps its name, by which the layer is known."""
        if name in self.halves:
            return self.halves[name]
        half = self.halves[name] = name if name in self.layer_weights and name in self.weights else name + _SUFFIX
        if name in self.weights:
            with np.errstate(over="ignore"):  # the check after the conversion names the layer
                tensor = numpy_helper.from_array(numpy_helper.to_array(self.weights[name]).astype("f2"), half)
            (self.weights[name] if half == name else self.graph.initializer.add()).CopyFrom(tensor)
        else:
            self.nodes.append(cast(name, half, TensorProto.FLOAT16))
            self.declare(half, name)
        return half

    def convert(self, node: onnx.NodeProto) -> None:
        for index, name in enumerate(_features(node)):
            if name in self.floats:
                node.input[index] = self.in_fp16(name)
        self.nodes.append(node)
        for index, name in enumerate(node.output):
            if name in ENDS:
                node.output[index] = name + _SUFFIX
                self.nodes.append(cast(node.output[index], name, TensorProto.FLOAT))
                self.declare(node.output[index], name)
            elif name in self.floats:
                self.halves[name] = name
                if node.op_type == "Cast":
                    node.attribute[0].i = TensorProto.FLOAT16


def to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    model = deepcopy(model)
    rewrite = _Rewrite(model)
    dense = {node.output[0] for node in dense_nodes(model)}
    for node in model.graph.node:
        if node.output[0] in dense:
            rewrite.convert(node)
        else:
            rewrite.nodes.append(node)
    for info in model.graph.value_info:
        if rewrite.halves.get(info.name) == info.name:
            info.type.tensor_type.elem_type = TensorProto.FLOAT16
    set_nodes(model, rewrite.nodes)
    add_functions(model)
    return model


def _features(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, but for those that hold coordinates."""
    if node.domain == contract.OP_DOMAIN:
        return list(node.input[:-1])
    return list(node.input[:1] if node.op_type == "Resize" else node.input)
