"""The two ways to turn the detection nodes into something that TensorRT runs well. Both are exact."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import onnx

from deploy_rcnn import contract
from deploy_rcnn.errors import UserError, require
from deploy_rcnn.graph.builder import Builder, Value
from deploy_rcnn.graph.nms import static_nms
from deploy_rcnn.graph.nodes import Body, replace_nodes
from deploy_rcnn.graph.proposals import select_proposals
from deploy_rcnn.graph.roi_align import static_roi_align
from deploy_rcnn.graph.roi_pool import static_roi_pool
from deploy_rcnn.runtime.engine_file import Shapes
from rcnn_plugins import NAMESPACE, OLDEST_CAPABILITY
from rcnn_plugins.attributes import to_attributes
from rcnn_plugins.plugin import Plugin

PLUGINS = "plugins"
PLUGIN_FREE = "plugin-free"
LOWERINGS = (PLUGINS, PLUGIN_FREE)

_STATIC_BODIES: dict[str, Body] = {
    contract.SELECT_PROPOSALS: select_proposals,
    contract.BATCHED_NMS: static_nms,
    contract.ROI_ALIGN: static_roi_align,
    contract.ROI_POOL: static_roi_pool,
}


def lower(model: onnx.ModelProto, lowering: str, capability: int | None = None) -> onnx.ModelProto:
    """A lowered copy. Plugins are compiled for `capability`, or else for the oldest GPU that they support."""
    lowered = deepcopy(model)
    replace_nodes(lowered, _plugin_bodies(capability or OLDEST_CAPABILITY) if lowering == PLUGINS else _STATIC_BODIES)
    return lowered


def with_static_inputs(model: onnx.ModelProto, shapes: Shapes) -> onnx.ModelProto:
    """A copy in which the batch, the height and the width are static where every profile has the same."""
    model = deepcopy(model)
    images, image_sizes = (tensor.type.tensor_type.shape.dim for tensor in model.graph.input)
    if not shapes.min_batch:
        images[0].dim_value = image_sizes[0].dim_value = shapes.batch
    if len(shapes.accepted_sizes) == 1:
        images[1].dim_value, images[2].dim_value = shapes.input_sizes[0]
    return model


def _plugin_bodies(capability: int) -> dict[str, Body]:
    require("triton", "The plugin lowering", "pip install triton")
    from rcnn_plugins import nms, proposals, roi_align

    def add_node(g: Builder, plugin: Plugin, *inputs: Value, **settings: Any) -> list[Value]:
        return g.node(
            plugin.name,
            *inputs,
            outputs=plugin.outputs,
            domain=contract.OP_DOMAIN,
            plugin_namespace=NAMESPACE,
            aot=1,
            **to_attributes(plugin, capability, settings),
        )

    def body(chain: Body) -> Body:
        def add_nodes(g: Builder, *inputs: Value, **attributes: Any) -> Sequence[Value]:
            try:
                return chain(partial(add_node, g), *inputs, **attributes)
            except ValueError as error:
                raise UserError(f"The plugins cannot take this model. {error} Use --lowering plugin-free.") from error

        return add_nodes

    return {
        contract.SELECT_PROPOSALS: body(proposals.select_proposals),
        contract.BATCHED_NMS: body(nms.batched_nms),
        contract.ROI_ALIGN: body(roi_align.roi_align),
        contract.ROI_POOL: static_roi_pool,  # it has no kernel
    }
