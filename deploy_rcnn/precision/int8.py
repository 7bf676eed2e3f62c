"""INT8 as QuantizeLinear and DequantizeLinear nodes, in the two forms that the two runtimes want.

ONNX Runtime computes a node in integers only if its inputs and its output are all quantised, and is fastest on uint8
with a zero point. TensorRT wants symmetric int8, on the inputs of layers and on shortcuts alone, and fuses the rest.
"""

from collections.abc import Collection
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from deploy_rcnn.precision.calibration import Calibration
from deploy_rcnn.precision.half import in_fp32
from deploy_rcnn.runtime.onnx_graph import bias_additions, layers, readers, set_nodes

# Without VNNI, an x86 CPU adds two products in 16 bits, and 2 x 255 x 64 is the most that fits. Depthwise
# convolutions take another way there, and a GPU has no such limit.
X86_WEIGHT_STEPS = 64
ALL_WEIGHT_STEPS = 127
FP16_SCALES_OPSET = 19  # its other operators take all that those of opset 18 take
FLAT_BEYOND = {"HardSwish": (-3.0, np.inf)}  # an activation that is constant outside a range needs no steps there
RPN_OUTPUTS = ("rpn.objectness", "rpn.deltas")  # in 8 bits, anchors would tie and boxes would move in jumps


class Steps(NamedTuple):
    scale: np.ndarray
    zero: np.ndarray
    axis: int = 0  # along which they vary, if they do


def quantisable(model: onnx.ModelProto) -> list[str]:
    """The layers that gain from INT8: not those that work on one pixel, as in squeeze-and-excitation."""
    sizes = {x.name: [dim.dim_value for dim in x.type.tensor_type.shape.dim] for x in model.graph.value_info}
    stored = {tensor.name: tensor.dims for tensor in model.graph.initializer}

    def suits(node: onnx.NodeProto) -> bool:
        if not all(name in stored for name in node.input[1:]):
            return False
        size = sizes.get(node.input[0], [])
        if node.op_type == "MatMul":
            return len(stored[node.input[1]]) == 2 and size[1:-1] != [1, 1]
        # In groups, a transposed convolution's weights have no axis of output channels to give scales to.
        return size[2:] != [1, 1] and (node.op_type != "ConvTranspose" or _attribute(node, "group", 1) == 1)

    return [name for name, (node, *_) in layers(model).items() if name not in RPN_OUTPUTS and suits(node)]


class _Rewrite:
    def __init__(self, model: onnx.ModelProto, calibration: Calibration, symmetric: bool) -> None:
        self.model = model
        self.calibration = calibration
        self.symmetric = symmetric
        self.in_fp16 = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer)
        self.float_type = np.float16 if self.in_fp16 else np.float32
        self.stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self.readers = readers(model)
        self.bias_additions = bias_additions(model)
        self.nodes: list[onnx.NodeProto] = []
        self.integer: dict[str, Steps] = {}  # the tensors that are made in integers
        self.copies: dict[str, str] = {}  # of float tensors, quantised for some of their readers
        self.weights: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # each layer's scales, and its rounding errors

    def values(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.stored[name]).astype("f4")

    def store(self, name: str, array: np.ndarray) -> str:
        if name in self.stored:
            self.stored[name].name = f"{name}_replaced"
        self.model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def stored_scale(self, scale: float | np.ndarray) -> np.ndarray:
        """In the type of the tensors. FP16 is rounded up, so that the largest value still fits and no scale is 0."""
        exact = np.asarray(scale, "f4")
        if not self.in_fp16:
            return exact
        rounded = exact.astype("f2")
        return np.where(rounded < exact, np.nextafter(rounded, np.float16(np.inf)), rounded)

    def steps(self, name: str) -> Steps:
        if name in self.integer:
            return self.integer[name]
        low, high = self.calibration.ranges[in_fp32(name)]
        if len(self.readers[name]) == 1:
            low, high = np.clip((low, high), *FLAT_BEYOND.get(self.readers[name][0].op_type, (-np.inf, np.inf)))
        low, high = min(low, 0), max(high, 1e-6)
        if self.symmetric:
            return Steps(self.stored_scale(max(-low, high) / 127), np.array(0, "i1"))
        return Steps(np.array((high - low) / 255, "f4"), np.array(round(255 * -low / (high - low)), "u1"))

    def pair(self, source: str | None, target: str, steps: Steps) -> None:
        """Q and DQ; or, with no `source`, DQ of integers that are stored."""
        inputs = [self.store(f"{target}_scale", steps.scale), self.store(f"{target}_zero", steps.zero)]
        axis: dict = {"axis": steps.axis} if steps.scale.ndim else {}
        if source:
            self.nodes.append(helper.make_node("QuantizeLinear", [source, *inputs], [f"{target}_q"], None, **axis))
        self.nodes.append(helper.make_node("DequantizeLinear", [f"{target}_q", *inputs], [target], None, **axis))

    def quantised(self, name: str) -> str:
        if name not in self.integer and name not in self.copies:
            self.copies[name] = f"{name}_int8"
            self.pair(name, self.copies[name], self.steps(name))
        return self.copies.get(name, name)

    def result_of(self, node: onnx.NodeProto) -> str:
        """Its output, after a ReLU that follows: a zero point of 0 does that one's work."""
        after = self.readers[node.output[0]]
        return after[0].output[0] if [reader.op_type for reader in after] == ["Relu"] else node.output[0]

    def quantise_weight(self, own_nodes: list[onnx.NodeProto]) -> None:
        first = own_nodes[0]
        name = first.input[1]
        axis = int(first.op_type in ("MatMul", "ConvTranspose"))  # that of the output channels
        weight = self.values(name).swapaxes(0, axis)
        depthwise = first.op_type == "Conv" and weight.shape[1] == 1 and _attribute(first, "group", 1) == len(weight)
        # Weights that come from an INT8 file keep their steps: rounding them to others would only add error.
        most = ALL_WEIGHT_STEPS if depthwise or (self.symmetric and not self.calibration.rounded) else X86_WEIGHT_STEPS
        scale = np.maximum(np.abs(weight).reshape(len(weight), -1).max(1) / most, 1e-12)
        if len(first.input) > 2:  # a dead channel's steps must not be so fine that its bias passes 32 bits
            finest = min(float(self.steps(node.input[0]).scale) for node in own_nodes)
            scale = np.maximum(scale, np.abs(self.values(first.input[2])) / finest / 2**29)
        scale = self.stored_scale(scale)
        column = scale.astype("f4").reshape(-1, *[1] * (weight.ndim - 1))
        integers = np.rint(weight / column).astype("i1")
        self.weights[name] = column.reshape(-1), (integers * column - weight).reshape(*weight.shape[:2], -1).sum(2)
        self.stored[name].name = f"{name}_float"  # the layer's name stays with what the node reads
        if self.symmetric:
            self.store(f"{name}_on_steps", (integers * column).astype(self.float_type).swapaxes(0, axis))
        else:
            self.store(f"{name}_q", integers.swapaxes(0, axis))
        steps = Steps(scale, np.zeros(len(scale), "i1"), axis)
        self.pair(f"{name}_on_steps" if self.symmetric else None, name, steps)

    def quantise_layer(self, node: onnx.NodeProto) -> None:
        """The bias makes up for what rounding the weights does to the mean of the output."""
        source = node.input[0]
        scale, errors = self.weights[node.input[1]]
        shift = np.zeros_like(scale)
        if (means := self.calibration.means.get(in_fp32(node.output[0]))) is not None:
            groups = _attribute(node, "group", 1)
            shift = (errors * np.repeat(means.reshape(groups, -1), len(scale) // groups, 0)).sum(1)
        name = f"{node.output[0]}_bias"
        if node.op_type == "MatMul":  # its bias, if it has one, is added in float
            if addition := self.bias_additions.get(node.output[0]):
                addition.input[1] = self.store(name, (self.values(addition.input[1]) - shift).astype(self.float_type))
            node.input[0] = self.quantised(source)
            return
        if node.op_type == "ConvTranspose":  # each output meets only one in so many of the weights
            shift = shift / np.prod(_attribute(node, "strides", 1))
        bias = (self.values(node.input[2]) if len(node.input) > 2 else 0) - shift
        scale = scale * self.steps(source).scale
        if self.symmetric:
            self.store(name, bias.astype(self.float_type))
        else:
            self.store(f"{name}_q", np.rint(bias / scale).clip(-(2**30), 2**30).astype("i4"))
            self.pair(None, name, Steps(scale, np.zeros(len(scale), "i4")))
        node.input[:] = [self.quantised(source), node.input[1], name]


def _attribute(node: onnx.NodeProto, name: str, default: int) -> Any:
    return next((helper.get_attribute_value(x) for x in node.attribute if x.name == name), default)


def to_int8(
    model: onnx.ModelProto, calibration: Calibration, chosen: Collection[str], for_tensorrt: bool = False
) -> onnx.ModelProto:
    """A copy with the `chosen` layers in INT8. The model is FP32, or for TensorRT may be FP16."""
    model = deepcopy(model)
    rewrite = _Rewrite(model, calibration, for_tensorrt)
    all_layers = layers(model)
    ranges, integer = calibration.ranges, rewrite.integer
    chosen_nodes = [node for name in chosen for node in all_layers[name]]
    read_in_int8 = {node.input[0] for node in chosen_nodes}
    layer_of = {node.output[0]: all_layers[name] for name in chosen for node in all_layers[name]}
    # A transformer's shortcuts carry its whole signal from block to block, and stay in float.
    made_in_int8 = {node.output[0] for node in chosen_nodes if node.op_type != "MatMul"}
    for node in model.graph.node:
        if own_nodes := layer_of.get(node.output[0]):
            if node.input[1] not in rewrite.weights:
                rewrite.quantise_weight(own_nodes)
            rewrite.quantise_layer(node)
            result = rewrite.result_of(node)
            if not for_tensorrt and (node.op_type == "Conv" or result != node.output[0]):
                integer[result] = rewrite.steps(result)
        elif node.op_type == "Add" and for_tensorrt:
            for main, shortcut in ((0, 1), (1, 0)):
                if node.input[main] in made_in_int8 and node.input[shortcut] in ranges:
                    node.input[shortcut] = rewrite.quantised(node.input[shortcut])
                    break
        elif node.op_type == "Add" and all(x in integer or x in read_in_int8 for x in node.input):
            if any(x in integer for x in node.input):
                node.input[:] = map(rewrite.quantised, list(node.input))
                integer[rewrite.result_of(node)] = rewrite.steps(rewrite.result_of(node))
        elif node.op_type in ("MaxPool", "Resize") and node.input[0] in integer:
            integer[node.output[0]] = integer[node.input[0]]
        rewrite.nodes.append(node)
        if (made := node.output[0]) in integer:
            node.output[0] = f"{made}_float"
            rewrite.pair(node.output[0], made, integer[made])
    set_nodes(model, rewrite.nodes)
    for opset in (opset for part in (model, *model.functions) for opset in part.opset_import):
        if rewrite.in_fp16 and not opset.domain:
            opset.version = max(opset.version, FP16_SCALES_OPSET)
    return model


def without_int8(model: onnx.ModelProto) -> tuple[onnx.ModelProto, Calibration]:
    """From ONNX Runtime's form: a float model with the rounded weights, and the ranges that it was calibrated to."""
    model = deepcopy(model)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    sources = {node.output[0]: node.input[0] for node in model.graph.node if node.op_type == "QuantizeLinear"}
    ranges, names = {}, {}
    for node in (node for node in model.graph.node if node.op_type == "DequantizeLinear"):
        (integers, scale, zero), (target,) = node.input, node.output
        if integers in stored:
            axis = _attribute(node, "axis", 0)
            values = (stored[integers].swapaxes(axis, -1) * stored[scale]).swapaxes(axis, -1).astype("f4")
            model.graph.initializer.append(numpy_helper.from_array(values, target))
        else:
            name = min(sources[integers], target, key=len)  # the other has a suffix
            names[sources[integers]] = names[target] = name
            ranges[name] = tuple(float((end - int(stored[zero])) * stored[scale]) for end in (0, 255))
    nodes = [node for node in model.graph.node if node.op_type not in ("QuantizeLinear", "DequantizeLinear")]
    for node in nodes:
        for listed in (node.input, node.output):
            listed[:] = [names.get(name, name) for name in listed]
    set_nodes(model, nodes)
    return model, Calibration(ranges, rounded=True)  # type: ignore[arg-type]
