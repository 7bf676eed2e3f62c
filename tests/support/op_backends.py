"""Each detection op in every form that it takes, behind one call on NumPy arrays."""

import importlib

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import helper

from deploy_rcnn import contract
from deploy_rcnn.engine.lowering import PLUGIN_FREE, PLUGINS, lower
from deploy_rcnn.engine.plan import compile_graph
from deploy_rcnn.engine.toolchain import find_toolchain
from deploy_rcnn.graph.nodes import add_functions
from deploy_rcnn.ops.nms import batched_nms
from deploy_rcnn.ops.proposals import select_proposals
from deploy_rcnn.ops.roi_align import roi_align, roi_pool
from deploy_rcnn.runtime.cuda import Stream
from deploy_rcnn.runtime.tensorrt import Profile, tensorrt_logger
from tests.support import real_tensorrt

BACKENDS = [
    "pytorch",
    "onnx",
    "plugin-free graph",
    "kernels",  # on a GPU where there is one, and else in Triton's interpreter
    "plugin graph",
    pytest.param("plugin-free engine", marks=pytest.mark.gpu),
    pytest.param("plugin engine", marks=pytest.mark.tensorrt),
]


def one_node_model(op_type, inputs, attributes):
    feeds = {f"x{number}": x for number, x in enumerate(inputs)}
    types = {
        contract.SELECT_PROPOSALS: ["f4", "f4"],
        contract.BATCHED_NMS: ["i4", "f4", "f4", "i4"],
        contract.ROI_ALIGN: [inputs[0].dtype],
        contract.ROI_POOL: [inputs[0].dtype],
    }
    outputs = {f"y{n}": helper.np_dtype_to_tensor_dtype(np.dtype(dtype)) for n, dtype in enumerate(types[op_type])}
    graph = helper.make_graph(
        [helper.make_node(op_type, list(feeds), list(outputs), domain=contract.OP_DOMAIN, **attributes)],
        op_type,
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feeds.items()],
        [helper.make_tensor_value_info(name, dtype, None) for name, dtype in outputs.items()],
    )
    if op_type == contract.SELECT_PROPOSALS:  # in a model, the level starts are known before it runs
        graph.initializer.append(
            helper.make_tensor("x3", graph.input[3].type.tensor_type.elem_type, inputs[3].shape, inputs[3])
        )
        del graph.input[3], feeds["x3"]
    opsets = [helper.make_opsetid("", contract.OPSET), helper.make_opsetid(contract.OP_DOMAIN, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    add_functions(model)
    return model, feeds


def run_op(request, op_type, *inputs, **attributes):
    backend = request.param
    if backend in ("pytorch", "kernels"):
        device = "cuda" if backend == "kernels" and torch.cuda.is_available() else "cpu"
        tensors = [torch.from_numpy(x).to(device) for x in inputs]
        outputs = (_pytorch if backend == "pytorch" else _kernels)(op_type, tensors, attributes)
        return [x.cpu().numpy() for x in outputs]
    model, feeds = one_node_model(op_type, inputs, attributes)
    if backend == "plugin graph":
        worker = request.getfixturevalue("interpreting_tensorrt")
        return list(worker.submit(real_tensorrt.run_graph, lower(model, PLUGINS), feeds).result().values())
    if backend.endswith("engine"):
        return _engine(model, feeds, PLUGINS if backend == "plugin engine" else PLUGIN_FREE)
    model = model if backend == "onnx" else lower(model, PLUGIN_FREE)
    return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]).run(None, feeds)


def _pytorch(op_type, tensors, attributes):
    if op_type in (contract.ROI_ALIGN, contract.ROI_POOL):
        return [(roi_align if op_type == contract.ROI_ALIGN else roi_pool)(tensors[:-1], tensors[-1], **attributes)]
    return (batched_nms if op_type == contract.BATCHED_NMS else select_proposals)(*tensors, **attributes)


def _kernels(op_type, tensors, attributes):
    pytest.importorskip("triton", reason="Triton is for Linux only")
    from rcnn_plugins import eager, nms, proposals, roi_align

    chains = {
        contract.SELECT_PROPOSALS: proposals.select_proposals,
        contract.BATCHED_NMS: nms.batched_nms,
        contract.ROI_ALIGN: roi_align.roi_align,
    }
    return chains[op_type](eager.run, *tensors, **attributes)


def _engine(model, feeds, lowering):
    toolchain, stream = find_toolchain(), Stream()
    trt, shapes = importlib.import_module(toolchain.library), {name: x.shape for name, x in feeds.items()}
    plan = compile_graph(model, lowering, toolchain, [shapes])
    with stream.current():
        runtime = trt.Runtime(tensorrt_logger(trt))
        outputs = Profile(trt, runtime.deserialize_cuda_engine(plan), stream, 0, shapes).run(feeds)
    stream.close()
    return [outputs[tensor.name] for tensor in model.graph.output]


def random_boxes(rng, shape, extent=200, largest=80):
    corners = rng.uniform(0, extent, (*shape, 2))
    return np.concatenate([corners, corners + rng.uniform(1, largest, (*shape, 2))], -1).astype(np.float32)
