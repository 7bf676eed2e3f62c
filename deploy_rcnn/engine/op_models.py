"""One detection op as an ONNX model of its own, and as an engine."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from deploy_rcnn import contract
from deploy_rcnn.engine import plan
from deploy_rcnn.engine.toolchain import find_toolchain
from deploy_rcnn.graph.nodes import add_functions
from deploy_rcnn.runtime.backend import Arrays
from deploy_rcnn.runtime.feeder import Feeder
from deploy_rcnn.runtime.tensorrt import static_engine

Node = tuple[str, list[np.ndarray], dict[str, Any]]
"""An op type, its inputs and its attributes."""


def model_of(nodes: Sequence[onnx.NodeProto], feeds: Arrays, outputs: dict[str, Any]) -> onnx.ModelProto:
    """`outputs` gives each one's NumPy type."""

    def declared(name: str, dtype: Any, shape: Sequence[int] | None = None) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    inputs = [declared(name, x.dtype, x.shape) for name, x in feeds.items()]
    graph = helper.make_graph(nodes, "op", inputs, [declared(*output) for output in outputs.items()])
    opsets = [helper.make_opsetid("", contract.OPSET), helper.make_opsetid(contract.OP_DOMAIN, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def one_node_model(
    op_type: str, inputs: Sequence[np.ndarray], attributes: dict[str, Any]
) -> tuple[onnx.ModelProto, Arrays]:
    feeds = {f"x{number}": x for number, x in enumerate(inputs)}
    types: dict[str, list] = {contract.SELECT_PROPOSALS: ["f4", "f4"], contract.BATCHED_NMS: ["i4", "f4", "f4", "i4"]}
    outputs = {f"y{number}": dtype for number, dtype in enumerate(types.get(op_type, [inputs[0].dtype]))}
    node = helper.make_node(op_type, list(feeds), list(outputs), domain=contract.OP_DOMAIN, **attributes)
    # In a model, the level starts are known before it runs.
    constants = [numpy_helper.from_array(feeds.pop("x3"), "x3")] if op_type == contract.SELECT_PROPOSALS else []
    model = model_of([node], feeds, outputs)
    model.graph.initializer.extend(constants)
    add_functions(model)
    return model, feeds


def engine_of(model: onnx.ModelProto, feeds: Arrays, lowering: str) -> Feeder:
    """Build a model for the shapes of `feeds`. Its `run` takes any key."""
    toolchain = find_toolchain()
    return static_engine(toolchain.library, plan.compile_graph(model, lowering, toolchain), feeds)
