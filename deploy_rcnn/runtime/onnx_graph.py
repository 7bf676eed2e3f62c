"""Looking into the graph of one of our ONNX files, and opening it up for inspection."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import onnx
from onnx import TensorProto, helper

from deploy_rcnn import contract


def tensor_types(model: onnx.ModelProto) -> dict[str, int]:
    graph = model.graph
    types = {info.name: info.type.tensor_type.elem_type for info in (*graph.input, *graph.value_info, *graph.output)}
    return types | {tensor.name: tensor.data_type for tensor in graph.initializer}


def readers(model: onnx.ModelProto) -> dict[str, list[onnx.NodeProto]]:
    found = defaultdict(list)
    for node in model.graph.node:
        for name in node.input:
            found[name].append(node)
    return found


def layers(model: onnx.ModelProto) -> dict[str, list[onnx.NodeProto]]:
    """Convolutions and linear layers by their paths in the PyTorch model, in the order in which they run.

    The RPN's have a node on every level. A linear layer is a MatMul where its input has more than two axes.
    """
    constants = {tensor.name for tensor in model.graph.initializer}
    found = defaultdict(list)
    for node in model.graph.node:
        if node.input and constants.issuperset(node.input):  # such as weights that are dequantised
            constants.update(node.output)
        elif node.op_type in ("Conv", "ConvTranspose", "Gemm") or (
            node.op_type == "MatMul" and node.input[1] in constants
        ):
            found[node.input[1].removeprefix("model.").removesuffix(".weight")].append(node)
    return dict(found)


def bias_additions(model: onnx.ModelProto) -> dict[str, onnx.NodeProto]:
    """By the output of a linear layer's MatMul, the Add whose second input is its bias."""
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    products = {node.output[0] for own in layers(model).values() for node in own if node.op_type == "MatMul"}
    return {
        name: node
        for name, (node, *others) in readers(model).items()
        if name in products and not others and node.op_type == "Add" and len(shapes.get(node.input[1], ())) == 1
    }


def set_nodes(model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto]) -> None:
    """Give a model these nodes, and drop the weights and shapes that none of them mentions."""
    graph = model.graph
    mentioned = {name for node in nodes for name in (*node.input, *node.output)}
    copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
    del graph.node[:]
    graph.node.extend(copies)
    for listed in (graph.initializer, graph.value_info):
        for index in reversed(range(len(listed))):
            if listed[index].name not in mentioned:
                del listed[index]


def cast(source: str, target: str, to: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [target], to=to)


def expose(model: onnx.ModelProto, names: Iterable[str]) -> None:
    """Make inner tensors outputs too."""
    inner = {x.name: x for x in model.graph.value_info}
    already = {x.name for x in model.graph.output}
    untyped = helper.make_empty_tensor_value_info
    model.graph.output.extend(inner.get(name) or untyped(name) for name in dict.fromkeys(names) if name not in already)


def expose_layers(model: onnx.ModelProto) -> dict[str, str]:
    """Make each layer's first output one of the model's. Gives their tensors' names, by their names in `contract`."""
    biased = bias_additions(model)
    tensors = {
        contract.LAYER + name: biased.get(node.output[0], node).output[0] for name, (node, *_) in layers(model).items()
    }
    expose(model, tensors.values())
    return tensors


def feed(model: onnx.ModelProto, names: Iterable[str]) -> None:
    """Have whatever reads these inner tensors read new inputs instead, named by `contract.given`."""
    inner = {info.name: info for info in model.graph.value_info}
    given = {name: contract.given(name) for name in names}
    for name in given:
        declared = model.graph.input.add()
        declared.CopyFrom(inner[name])
        declared.name = given[name]
    for node in model.graph.node:
        node.input[:] = [given.get(name, name) for name in node.input]


def open_for_probing(model: onnx.ModelProto, levels: int) -> dict[str, str]:
    """Give a model the inputs and outputs of `Backend.probe`. Returns each output's tensor."""
    stages = contract.stage_names(levels)
    tensors = {name: name for name in (*contract.OUTPUTS, *stages)} | expose_layers(model)
    tensors[contract.NORMALISED] = next(iter(layers(model).values()))[0].input[0]
    expose(model, tensors.values())
    feed(model, stages)
    return tensors


def compute_in_fp32(model: onnx.ModelProto, rounding: bool) -> None:
    """Make an FP16 model's nodes FP32; with `rounding`, each result then takes the nearest FP16 value, or overflows.

    Left to itself on a CPU, ONNX Runtime computes in FP32 and rounds nothing, which hides what FP16 costs.
    """
    halves = {name for name, kind in tensor_types(model).items() if kind == TensorProto.FLOAT16}
    for tensor in model.graph.initializer:
        if tensor.name in halves:
            tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype("f4"), tensor.name))
    for info in (*model.graph.input, *model.graph.value_info, *model.graph.output):
        if info.name in halves:
            info.type.tensor_type.elem_type = TensorProto.FLOAT
    for node in (*model.graph.node, *(node for function in model.functions for node in function.node)):
        for attribute in node.attribute:
            if node.op_type == "Cast" and attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
                attribute.i = TensorProto.FLOAT
    nodes = []
    for node in model.graph.node:
        nodes.append(node)
        for index, name in enumerate(node.output):
            if rounding and name in halves:
                node.output[index] = f"{name}_exact"
                nodes.append(cast(f"{name}_exact", f"{name}_rounded", TensorProto.FLOAT16))
                nodes.append(cast(f"{name}_rounded", name, TensorProto.FLOAT))
    set_nodes(model, nodes)
