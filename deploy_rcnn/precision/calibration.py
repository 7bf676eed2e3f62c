"""What the FP32 model's tensors hold on the user's images."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import TensorProto

from deploy_rcnn.graph.builder import Builder, Value
from deploy_rcnn.precision.half import dense_nodes
from deploy_rcnn.runtime.backend import Arrays
from deploy_rcnn.runtime.onnx_graph import expose, layers, set_nodes, tensor_types
from deploy_rcnn.runtime.onnx_runtime import open_session

MACS_A_VALUE = 32  # moving one value in or out of a layer takes about as long as this many multiply-adds


@dataclass(frozen=True)
class Calibration:
    ranges: dict[str, tuple[float, float]]  # by tensor: the mean over the images of its lowest and its highest value
    means: Arrays = field(default_factory=dict)  # by the output of a layer's node: of its input, by channel
    costs: dict[str, float] = field(default_factory=dict)  # by layer: its share of all the dense work
    rounded: bool = False  # whether it comes from an INT8 file, whose weights are already rounded


def calibrate(model: onnx.ModelProto, inputs: Iterable[Arrays]) -> Calibration:
    """The graph itself reduces each tensor, so memory does not grow with the images.

    ONNX Runtime's calibrators give ranges alone, and correcting the biases takes the means from the same pass.
    """
    model = deepcopy(model)
    types = tensor_types(model)
    g = Builder("calibration")
    all_layers = layers(model)
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    dense = dense_nodes(model)
    layer_nodes = [node for own in all_layers.values() for node in own]
    products = [node for node in dense if node.op_type == "MatMul"]  # those of attention too, which have no weights
    tensors = [node.input[0] for node in (*layer_nodes, *products)] + [node.output[0] for node in dense]
    values = {name: Value(g, name) for name in tensors if types.get(name) == TensorProto.FLOAT}
    wanted = {("low", name): g.ReduceMin(x, keepdims=0) for name, x in values.items()}
    wanted |= {("high", name): x.max() for name, x in values.items()}
    wanted |= {("size", name): g.Size(x) for name, x in values.items()}
    wanted |= {("depth", node.output[0]): g.Shape(values[node.input[0]], start=-1) for node in products}
    for node in layer_nodes:
        source = values[node.input[0]]
        rows = g.GlobalAveragePool(source) if node.op_type.startswith("Conv") else g.Flatten(source, axis=-1)
        wanted["mean", node.output[0]] = g.ReduceMean(rows, [0])
    set_nodes(model, [*model.graph.node, *g.nodes])
    expose(model, (value.name for value in wanted.values()))
    session = open_session(model)
    runs = [session.run([value.name for value in wanted.values()], feeds) for feeds in inputs]
    found = {key: np.mean(column, 0) for key, column in zip(wanted, zip(*runs, strict=True), strict=True)}

    def work(node: onnx.NodeProto) -> float:
        read, written = found["size", node.input[0]], found["size", node.output[0]]
        if node.op_type == "MatMul":
            multiply_adds = written * found["depth", node.output[0]].item()
        else:  # a transposed convolution spreads each value that it reads; the others gather each that they write
            places = read if node.op_type == "ConvTranspose" else written
            multiply_adds = places * np.prod(shapes.get(node.input[1], [1])[1:])
        return float(multiply_adds + MACS_A_VALUE * (read + written))

    total = sum(map(work, {node.output[0]: node for node in (*layer_nodes, *products)}.values()))
    return Calibration(
        {name: (float(found["low", name]), float(found["high", name])) for name in values},
        {name: mean.reshape(-1) for (kind, name), mean in found.items() if kind == "mean"},
        {name: sum(map(work, own)) / total for name, own in all_layers.items()},
    )
