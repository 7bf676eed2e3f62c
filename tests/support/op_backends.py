"""Each detection op in every form that it takes, behind one call on NumPy arrays."""

from contextlib import closing, contextmanager

import numpy as np
import onnxruntime
import pytest
import torch

from deploy_rcnn import contract
from deploy_rcnn.engine.lowering import PLUGIN_FREE, PLUGINS, lower
from deploy_rcnn.engine.op_models import engine_of, one_node_model
from deploy_rcnn.ops import kernels
from deploy_rcnn.ops.nms import batched_nms
from deploy_rcnn.ops.proposals import select_proposals
from deploy_rcnn.ops.roi_align import roi_align, roi_pool
from rcnn_plugins.tuning import trying
from tests.support.plugin_graph import PluginGraph

BACKENDS = [
    "pytorch",
    "onnx",
    "plugin-free graph",
    pytest.param("kernels", marks=pytest.mark.kernels),  # on a GPU where there is one, and else in Triton's interpreter
    "plugin graph",  # its compiled PTX, on the executor
    pytest.param("plugin PTX", marks=pytest.mark.gpu),  # the same PTX, launched by the CUDA driver
    pytest.param("plugin-free engine", marks=pytest.mark.gpu),
    pytest.param("plugin engine", marks=pytest.mark.tensorrt),
]

# The interpreter's time goes by the number of programs. The executor runs the tiles that a GPU gets.
INTERPRETED_TILES = {"rank_rows": 256, "rank_columns": 1024, "sort_rows": 128, "sort_columns": 512, "order_rows": 64}


@contextmanager
def device_for(on_kernels):
    if on_kernels:
        pytest.importorskip("triton", reason="Triton is for Linux only")
    device = "cuda" if on_kernels and torch.cuda.is_available() else "cpu"
    with kernels.chosen(device, on_kernels), trying(**INTERPRETED_TILES if device == "cpu" else {}):
        yield device


def run_op(request, op_type, *inputs, **attributes):
    backend = request.param
    if backend == "plugin PTX":
        from tests.support import driver_launch

        request.getfixturevalue("monkeypatch").setattr("rcnn_plugins.eager.launch", driver_launch.launch)
    if backend in ("pytorch", "kernels", "plugin PTX"):
        with device_for(backend != "pytorch") as device:
            outputs = _pytorch(op_type, [torch.from_numpy(x).to(device) for x in inputs], attributes)
        return [x.cpu().numpy() for x in outputs]
    model, feeds = one_node_model(op_type, inputs, attributes)
    if backend == "plugin graph":
        graph = PluginGraph(request.getfixturevalue("compiling_tensorrt"), lower(model, PLUGINS))
        return list(graph.run(feeds).values())
    if backend.endswith("engine"):
        with closing(engine_of(model, feeds, PLUGINS if backend == "plugin engine" else PLUGIN_FREE)) as engine:
            outputs, _ = engine.run((), feeds)
        return [outputs[tensor.name] for tensor in model.graph.output]
    model = model if backend == "onnx" else lower(model, PLUGIN_FREE)
    return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]).run(None, feeds)


def _pytorch(op_type, tensors, attributes):
    if op_type in (contract.ROI_ALIGN, contract.ROI_POOL):
        return [(roi_align if op_type == contract.ROI_ALIGN else roi_pool)(tensors[:-1], tensors[-1], **attributes)]
    return (batched_nms if op_type == contract.BATCHED_NMS else select_proposals)(*tensors, **attributes)


def random_boxes(rng, shape, extent=200, largest=80):
    corners = rng.uniform(0, extent, (*shape, 2))
    return np.concatenate([corners, corners + rng.uniform(1, largest, (*shape, 2))], -1).astype(np.float32)
