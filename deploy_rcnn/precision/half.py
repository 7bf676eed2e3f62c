"""FP16 for the dense layers. Box coordinates, IoU and scores stay FP32."""

from copy import deepcopy

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from deploy_rcnn import contract
from deploy_rcnn.graph.nodes import add_functions
from deploy_rcnn.runtime.onnx_graph import LAYER_TYPES, cast, set_nodes, tensor_types

ENDS = (contract.OBJECTNESS, contract.DELTAS, contract.CLASS_LOGITS, contract.BOX_DELTAS)


def dense_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """The layers, and all that works on their FP32 results before those become one of `ENDS`."""
    types, reached, found = tensor_types(model), set(), []
    for node in model.graph.node:
        if node.op_type in LAYER_TYPES or any(name in reached for name in node.input):
            found.append(node)
            reached |= {name for name in node.output if types.get(name) == TensorProto.FLOAT and name not in ENDS}
    return found


def to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    model = deepcopy(model)
    graph, types = model.graph, tensor_types(model)
    floats = {name for name, kind in types.items() if kind == TensorProto.FLOAT}
    dense = {node.output[0] for node in dense_nodes(model)}
    weights, nodes = {tensor.name: tensor for tensor in graph.initializer}, []
    halves: dict[str, str] = {}  # an FP32 tensor's name, to that of its FP16 form

    def declare(name: str, like: str) -> None:
        info = graph.value_info.add()
        info.CopyFrom(next(other for other in graph.value_info if other.name == like))
        info.name, info.type.tensor_type.elem_type = name, TensorProto.FLOAT16

    def in_fp16(name: str, is_layers_own: bool) -> str:
        if name not in halves:
            halves[name] = name if is_layers_own and name in weights else f"{name}_fp16"
            if name in weights:
                with np.errstate(over="ignore"):  # the check after the conversion names the layer
                    half = numpy_helper.from_array(numpy_helper.to_array(weights[name]).astype("f2"), halves[name])
                (weights[name] if halves[name] == name else graph.initializer.add()).CopyFrom(half)
            else:
                nodes.append(cast(name, halves[name], TensorProto.FLOAT16))
                declare(halves[name], name)
        return halves[name]

    for node in graph.node:
        if node.output[0] not in dense:
            nodes.append(node)
            continue
        for index, name in enumerate(_features(node)):
            if name in floats:
                node.input[index] = in_fp16(name, node.op_type in LAYER_TYPES and index == 1)
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in ENDS:
                node.output[index] = f"{name}_fp16"
                nodes.append(cast(node.output[index], name, TensorProto.FLOAT))
                declare(node.output[index], name)
            elif name in floats:
                halves[name] = name
                if node.op_type == "Cast":
                    node.attribute[0].i = TensorProto.FLOAT16
    for info in graph.value_info:
        if halves.get(info.name) == info.name:
            info.type.tensor_type.elem_type = TensorProto.FLOAT16
    set_nodes(model, nodes)
    add_functions(model)
    return model


def _features(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, but for those that hold coordinates."""
    if node.domain == contract.OP_DOMAIN:
        return list(node.input[:-1])
    return list(node.input[:1] if node.op_type == "Resize" else node.input)
