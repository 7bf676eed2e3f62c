"""Giving linear layers their names back."""

import numpy as np
import onnx
from onnx import numpy_helper
from torch import nn

from deploy_rcnn.runtime.onnx_graph import layers


def name_linear_weights(graph: onnx.ModelProto, model: nn.Module) -> None:
    """A layer is known by the name of its weights, which the exporter replaces when it transposes them for a MatMul."""
    stored = {tensor.name: tensor for tensor in graph.graph.initializer}
    unnamed = {
        name: module.weight.detach().numpy().T
        for path, module in model.named_modules(prefix="model")
        if isinstance(module, nn.Linear) and (name := f"{path}.weight") not in stored
    }
    names = {}
    for node, *_ in layers(graph).values():
        if node.op_type == "MatMul" and node.input[1] in stored:
            values = numpy_helper.to_array(stored[node.input[1]])
            if source := next((name for name, own in unnamed.items() if np.array_equal(own, values)), None):
                names[node.input[1]] = source
                del unnamed[source]
    for value in (*graph.graph.initializer, *graph.graph.value_info):
        value.name = names.get(value.name, value.name)
    for node in graph.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
