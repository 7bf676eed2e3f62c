"""A plugin graph, run with no GPU: its standard nodes on ONNX Runtime, and its plugins' PTX on the executor.

Each plugin's PTX, launch size, arguments, formats and output shapes are those that TensorRT's bindings give.
"""

from copy import deepcopy
from itertools import groupby

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from deploy_rcnn import contract
from deploy_rcnn.runtime.backend import Backend
from deploy_rcnn.runtime.onnx_file import description_of
from deploy_rcnn.runtime.onnx_graph import compute_in_fp32, expose, open_for_probing, tensor_types
from tests.support import real_tensorrt
from tests.support.ptx import run_kernel


def kernel_of(worker, node, inputs):
    """`inputs` gives each one's shape and the name of its NumPy type."""
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return worker.submit(real_tensorrt.configure, node.op_type, attributes, inputs).result()


class PluginGraph:
    def __init__(self, worker, model):
        self._worker = worker
        self._model = model = deepcopy(model)
        self._halves = {name for name, kind in tensor_types(model).items() if kind == TensorProto.FLOAT16}
        compute_in_fp32(model, rounding=True)  # so that the standard nodes really round to FP16
        self._weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        self._parts = [list(nodes) for _, nodes in groupby(model.graph.node, lambda node: node.domain)]
        self._sessions = {}
        self._kernels = {}
        self.launches = []  # each plugin's name and `Counts`

    def run(self, feeds):
        values = self._weights | feeds
        for index, nodes in enumerate(self._parts):
            if nodes[0].domain:
                for node in nodes:
                    outputs = self._launch(node, [self._typed(name, values[name]) for name in node.input])
                    values.update(zip(node.output, outputs, strict=True))
            else:
                values |= self._run_standard(index, values)
        return {x.name: self._typed(x.name, _whole(x.name, values[x.name])) for x in self._model.graph.output}

    def _typed(self, name, value):
        return value.astype("f2") if name in self._halves else value

    def _launch(self, node, inputs):
        described = tuple((x.shape, x.dtype.name) for x in inputs)
        key = node.output[0], described
        if key not in self._kernels:
            self._kernels[key] = kernel_of(self._worker, node, described)
        kernel = self._kernels[key]
        packed = [_in_format(x, name) for x, name in zip(inputs, kernel.formats, strict=True)]
        outputs = [np.ma.masked_all(*output) for output in kernel.outputs]
        self.launches.append((kernel.plugin, run_kernel(kernel, kernel.grid, packed, kernel.scalars, outputs)))
        return outputs

    def _run_standard(self, index, values):
        nodes = self._parts[index]
        made = {name for node in nodes for name in node.output}
        read_later = {name for later in self._parts[index + 1 :] for node in later for name in node.input}
        wanted = sorted(made & (read_later | {x.name for x in self._model.graph.output}))
        if not wanted:
            return {}
        read = {name for node in nodes for name in node.input if name} - made
        feeds = _widened({name: _whole(name, values[name]) for name in read - self._weights.keys()})
        if index not in self._sessions:
            self._sessions[index] = self._open(nodes, feeds, read, wanted)
        return dict(zip(wanted, self._sessions[index].run(wanted, feeds), strict=True))

    def _open(self, nodes, feeds, read, wanted):
        kinds = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in feeds.items()}
        inputs = [helper.make_tensor_value_info(name, kinds[name], [None] * x.ndim) for name, x in feeds.items()]
        outputs = list(map(helper.make_empty_tensor_value_info, wanted))
        weights = [tensor for tensor in self._model.graph.initializer if tensor.name in read]
        graph = helper.make_graph(nodes, "part", inputs, outputs, weights)
        part = helper.make_model(graph, opset_imports=self._model.opset_import, ir_version=self._model.ir_version)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # more would spin while the executor runs
        return onnxruntime.InferenceSession(part.SerializeToString(), options, ["CPUExecutionProvider"])


def _whole(name, value):
    assert not np.ma.is_masked(value), f"a plugin leaves part of {name} unwritten"
    return np.ma.getdata(value)


def _in_format(x, name):
    if name == "LINEAR":
        return x
    spare_channels = -x.shape[1] % {"HWC": 1, "HWC8": 8}[name]
    return np.pad(x.transpose(0, 2, 3, 1), [(0, 0)] * 3 + [(0, spare_channels)])


class PluginGraphBackend(Backend):
    """A lowered model, as `parity` takes one."""

    def __init__(self, worker, model, stages=False):
        super().__init__(description_of(model), stages)
        self._worker, self._model = worker, model
        shown = deepcopy(model)
        expose(shown, self.output_names)
        self.graph = PluginGraph(worker, shown)

    def infer(self, images, image_sizes):
        return _widened(self.graph.run({contract.IMAGES: images, contract.IMAGE_SIZES: image_sizes}))

    def probe(self, inputs):
        model = deepcopy(self._model)
        tensors = open_for_probing(model, self.description.levels)
        values = _widened(PluginGraph(self._worker, model).run(inputs))
        return {name: values[tensor] for name, tensor in tensors.items()}

    def close(self):
        pass


def _widened(values):
    return {name: x.astype("f4") if x.dtype == "f2" else x for name, x in values.items()}
