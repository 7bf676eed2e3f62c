"""Giving the detection nodes of a model their bodies, or replacing them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from deploy_rcnn import contract
from deploy_rcnn.graph.builder import Builder, Value
from deploy_rcnn.graph.nms import standard_nms
from deploy_rcnn.graph.proposals import select_proposals
from deploy_rcnn.graph.roi_align import standard_roi_align
from deploy_rcnn.graph.roi_pool import standard_roi_pool

Body = Callable[..., Sequence[Value]]
"""Takes a builder, a node's inputs, and its attributes by keyword. Returns its outputs."""

STANDARD_BODIES: dict[str, Body] = {
    contract.SELECT_PROPOSALS: select_proposals,
    contract.BATCHED_NMS: standard_nms,
    contract.ROI_ALIGN: standard_roi_align,
    contract.ROI_POOL: standard_roi_pool,
}


def add_functions(model: onnx.ModelProto) -> None:
    """Define each detection op as a local function of standard operators."""
    del model.functions[:]
    nodes = {node.op_type: node for node in model.graph.node if node.domain == contract.OP_DOMAIN}
    for op_type, node in nodes.items():
        g = Builder("value")
        inputs = [f"input_{number}" for number in range(len(node.input))]
        outputs = [f"output_{number}" for number in range(len(node.output))]
        g.bind(STANDARD_BODIES[op_type](g, *_inputs(g, model, node, inputs), **_attributes(node)), outputs)
        opsets = [helper.make_opsetid("", contract.OPSET)]
        attributes = list(_attributes(node))
        model.functions.append(helper.make_function(node.domain, op_type, inputs, outputs, g.nodes, opsets, attributes))


def replace_nodes(model: onnx.ModelProto, bodies: Mapping[str, Body]) -> None:
    """Put a body in the place of each detection node, by its op type."""
    g = Builder("lowered")
    for node in list(model.graph.node):
        if node.domain == contract.OP_DOMAIN:
            g.bind(bodies[node.op_type](g, *_inputs(g, model, node, node.input), **_attributes(node)), node.output)
        else:
            g.nodes.append(node)
    del model.graph.node[:], model.functions[:]
    model.graph.node.extend(g.nodes)


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _inputs(g: Builder, model: onnx.ModelProto, node: onnx.NodeProto, names: Sequence[str]) -> list[Value]:
    """The node's inputs, with their types and shapes, under `names`."""
    graph = model.graph
    known = {tensor.name: (tuple(tensor.dims), tensor.data_type) for tensor in graph.initializer}
    for info in (*graph.input, *graph.value_info, *graph.output):
        tensor = info.type.tensor_type
        known[info.name] = (tuple(dim.dim_value or None for dim in tensor.shape.dim), tensor.elem_type)
    return [Value(g, name, *known[source]) for name, source in zip(names, node.input, strict=True)]
