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
    means: Arrays = field(default_factory=dict)  # of each layer's input, by channel
    costs: dict[str, float] = field(default_factory=dict)  # by layer: its share of all layers' work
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
    nodes = [node for own in all_layers.values() for node in own]
    tensors = [node.input[0] for node in nodes] + [node.output[0] for node in dense_nodes(model)]
    values = {name: Value(g, name) for name in tensors if types.get(name) == TensorProto.FLOAT}
    wanted = {("low", name): g.ReduceMin(x, keepdims=0) for name, x in values.items()}
    wanted |= {("high", name): x.max() for name, x in values.items()}
    wanted |= {("size", name): g.Size(x) for name, x in values.items()}
    for node in nodes:
        maps = values[node.input[0]]
        wanted["mean", maps.name] = g.ReduceMean(g.GlobalAveragePool(maps) if node.op_type == "Conv" else maps, [0])
    set_nodes(model, [*model.graph.node, *g.nodes])
    expose(model, (value.name for value in wanted.values()))
    session = open_session(model)
    runs = [session.run([value.name for value in wanted.values()], feeds) for feeds in inputs]
    found = {key: np.mean(column, 0) for key, column in zip(wanted, zip(*runs, strict=True), strict=True)}

    def work(node: onnx.NodeProto) -> float:
        read, written = found["size", node.input[0]], found["size", node.output[0]]
        return float(written * np.prod(shapes.get(node.input[1], [1])[1:]) + MACS_A_VALUE * (read + written))

    costs = {name: sum(map(work, own)) for name, own in all_layers.items()}
    return Calibration(
        {name: (float(found["low", name]), float(found["high", name])) for name in values},
        {name: mean.reshape(-1) for (kind, name), mean in found.items() if kind == "mean"},
        {name: cost / sum(costs.values()) for name, cost in costs.items()},
    )
