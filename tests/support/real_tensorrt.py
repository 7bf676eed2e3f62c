"""The plugins under TensorRT's own `tensorrt.plugin`, with no GPU.

The bindings and the plugin registry are the real ones. The builder is not: a stub library lets the bindings load,
and plain integers stand in for its shape expressions. Everything here runs in a worker process, so that the rest of
the tests never see this half of a TensorRT.
"""

import ctypes
import importlib
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
from onnx import helper

BUILDER_SYMBOLS = (
    "getNvOnnxParserVersion",
    "createNvOnnxParser_INTERNAL",
    "createNvOnnxParserRefitter_INTERNAL",
    "createInferBuilder_INTERNAL",
    "getBuilderPluginRegistry",
    "initLibNvInferPlugins",
)


def worker(folder, interpret):
    """With `interpret` the worker runs kernels, and without it compiles them: Triton does one or the other."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (folder, interpret))


@dataclass
class Dimension:
    value: int


class ExpressionBuilder:
    constant = Dimension

    def operation(self, operation, first, second):
        method = {"SUM": "__add__", "SUB": "__sub__", "PROD": "__mul__", "FLOOR_DIV": "__floordiv__"}[operation.name]
        return Dimension(getattr(first.value, method)(second.value))


class Scalars(dict):
    nbSymExprs = 0


def _start(folder, interpret):
    os.environ["TRITON_INTERPRET"] = str(int(interpret))
    lean = Path(find_spec("tensorrt_lean_libs").origin).with_name("libnvinfer_lean.so.11")
    ctypes.CDLL(str(lean), ctypes.RTLD_GLOBAL)
    (folder / "stub.c").write_text("".join(f"void *{name}(void) {{ return 0; }}\n" for name in BUILDER_SYMBOLS))
    for name in ("libnvinfer.so.11", "libnvonnxparser.so.11", "libnvinfer_plugin.so.11"):
        subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", name, "stub.c"], cwd=folder, check=True)
        ctypes.CDLL(str(folder / name))
    trt = sys.modules["tensorrt"] = importlib.import_module("tensorrt_bindings")
    registry = importlib.import_module("rcnn_plugins.registry")
    trt.IDimensionExpr, trt.DimsExprs = Dimension, lambda rank: [None] * rank
    sys.modules["tensorrt.plugin._tensor"].SymExprImpl = lambda expression: expression._expr.value
    if interpret:
        from rcnn_plugins.ptx import Ptx

        registry.compile_ptx = lambda plugin, inputs, launch, architecture: Ptx(
            plugin.name, repr(launch.constants), 32 * launch.warps, 0
        )


def registered():
    import tensorrt as trt

    creators = trt.get_plugin_registry().all_creators
    return trt.__version__, sorted(creator.name for creator in creators if creator.plugin_namespace == "deploy_rcnn")


def _configure(node, inputs):
    """Take a plugin node through the calls that the parser and the builder make."""
    import tensorrt as trt

    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    namespace = attributes["plugin_namespace"].decode()
    assert attributes["aot"] == 1
    creator = trt.get_plugin_registry().get_creator(node.op_type, "1", namespace)
    kinds = {int: ("i4", trt.PluginFieldType.INT32), float: ("f4", trt.PluginFieldType.FLOAT32)}
    given = [(field.name, *kinds[type(attributes[field.name])]) for field in creator.field_names]
    arrays = [np.array([attributes[name]], dtype) for name, dtype, _ in given]
    fields = [trt.PluginField(name, array, kind) for (name, _, kind), array in zip(given, arrays, strict=True)]
    request = trt.QuickPluginCreationRequest.STRICT_AOT
    plugin = creator.create_plugin(
        node.op_type, namespace, trt.PluginFieldCollection(fields), trt.TensorRTPhase.BUILD, request
    )

    as_trt = {np.dtype(trt.nptype(kind)): kind for kind in (trt.float32, trt.float16, trt.int32, trt.int64)}
    input_types = [as_trt[x.dtype] for x in inputs]
    output_types = plugin.get_output_data_types(input_types, [x.ndim for x in inputs])
    assert len(output_types) == len(node.output)
    dimensions = [[Dimension(size) for size in x.shape] for x in inputs]
    shapes = [[size.value for size in shape] for shape in plugin.get_output_shapes(dimensions, [], ExpressionBuilder())]

    tensors = [trt.DynamicPluginTensorDesc() for _ in (*inputs, *shapes)]
    offered = plugin.get_supported_format_combinations(tensors, len(inputs))
    assert [each.type for each in offered] == [*input_types, *output_types]
    for tensor, each in zip(tensors, offered, strict=True):
        tensor.desc = each
    plugin.configure_plugin(tensors[: len(inputs)], tensors[len(inputs) :])
    plugin.set_tactic(next(iter(plugin.get_valid_tactics()), 0))
    launch, scalars = SimpleNamespace(), Scalars()
    plugin.get_launch_params(dimensions, tensors, len(inputs), launch, scalars, ExpressionBuilder())
    entry, code = plugin.get_kernel(offered[: len(inputs)], offered[len(inputs) :])
    return SimpleNamespace(
        name=node.op_type,
        entry=entry,
        code=code.decode(),
        launch=launch,
        scalars=[scalars[i] for i in range(scalars.nbSymExprs)],
        formats=[each.format.name for each in offered[: len(inputs)]],
        outputs=[(shape, trt.nptype(kind)) for shape, kind in zip(shapes, output_types, strict=True)],
    )


def _launch(kernel, inputs):
    import torch

    from rcnn_plugins.registry import PLUGINS

    packed = [
        x if layout == "LINEAR" else x.transpose(0, 2, 3, 1) for x, layout in zip(inputs, kernel.formats, strict=True)
    ]
    guarded = [
        np.full(np.prod(shape) + 128, 12345, dtype) for shape, dtype in kernel.outputs
    ]  # TensorRT clears nothing
    grid = (kernel.launch.grid_x, kernel.launch.grid_y, kernel.launch.grid_z)
    PLUGINS[kernel.name].kernel[grid](
        *(torch.from_numpy(x.copy()) for x in packed),
        *kernel.scalars,
        *(torch.from_numpy(x[64:-64]) for x in guarded),
        **eval(kernel.code),
    )
    assert all((x[:64] == x[0]).all() and (x[-64:] == x[0]).all() for x in guarded), "a write outside an output"
    return [x[64:-64].reshape(shape) for x, (shape, _) in zip(guarded, kernel.outputs, strict=True)]


def _run_standard(model, nodes, values, wanted):
    made = {name for node in nodes for name in node.output}
    feeds = {name: values[name] for node in nodes for name in node.input if name and name not in made}
    inputs = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feeds.items()
    ]
    if names := sorted(made & wanted):
        graph = helper.make_graph(nodes, "part", inputs, [helper.make_empty_tensor_value_info(n) for n in names])
        part = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
        session = onnxruntime.InferenceSession(part.SerializeToString(), providers=["CPUExecutionProvider"])
        values.update(zip(names, session.run(names, feeds), strict=True))


def run_graph(model, feeds):
    """Standard nodes on ONNX Runtime; each plugin by its own shapes, formats, grid, argument order and kernel."""
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer} | feeds
    nodes, outputs, start = list(model.graph.node), [tensor.name for tensor in model.graph.output], 0
    for index, node in enumerate(nodes):
        if node.domain:
            _run_standard(model, nodes[start:index], values, {*outputs, *(x for n in nodes[index:] for x in n.input)})
            inputs = [values[name] for name in node.input]
            values.update(zip(node.output, _launch(_configure(node, inputs), inputs), strict=True))
            start = index + 1
    _run_standard(model, nodes[start:], values, set(outputs))
    return {name: values[name] for name in outputs}


def compile_graph(model, feeds):
    """What TensorRT would be handed for each plugin of a graph that has no other nodes."""
    values, kernels = dict(feeds), []
    for node in (node for node in model.graph.node if node.domain):
        kernels.append(_configure(node, [values[name] for name in node.input]))
        values.update(zip(node.output, (np.empty(*output) for output in kernels[-1].outputs), strict=True))
    return kernels
