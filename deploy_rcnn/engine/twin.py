"""An engine has no inner tensors to read. Its twin is built from the same ONNX file, with those as outputs."""

from contextlib import closing
from copy import deepcopy
from dataclasses import replace

import onnx

from deploy_rcnn import contract
from deploy_rcnn.engine import plan
from deploy_rcnn.engine.toolchain import find_toolchain
from deploy_rcnn.errors import UserError
from deploy_rcnn.files import sha256
from deploy_rcnn.precision.half import to_fp16
from deploy_rcnn.precision.reduction import Reduction
from deploy_rcnn.runtime.backend import Arrays
from deploy_rcnn.runtime.engine_file import Engine
from deploy_rcnn.runtime.onnx_file import read_onnx
from deploy_rcnn.runtime.onnx_graph import expose, open_for_probing
from deploy_rcnn.runtime.tensorrt import TensorRTBackend, static_engine


class Twin(TensorRTBackend):
    def __init__(self, engine: Engine, graph: onnx.ModelProto | None = None) -> None:
        """`graph` is what the engine was built from, if that is still at hand."""
        self._graph = graph or _graph_of(engine)
        self._toolchain = find_toolchain()
        if self._toolchain.library != engine.description.library:
            raise UserError(f"{engine.path} was not built with {self._toolchain}. Rebuild it: {engine.rebuild_command}")
        model = deepcopy(self._graph)
        self._probing: dict[tuple[int, ...], bytes] = {}
        expose(model, contract.stage_names(engine.description.model.levels))
        super().__init__(replace(engine, plan=plan.build_plan(model, engine.description, self._toolchain)), stages=True)

    def probe(self, inputs: Arrays) -> Arrays:
        model = deepcopy(self._graph)
        shape = inputs[contract.IMAGES].shape
        tensors = open_for_probing(model, self.description.levels)
        if shape not in self._probing:
            for declared in model.graph.input:
                for dim, size in zip(declared.type.tensor_type.shape.dim, inputs[declared.name].shape, strict=True):
                    dim.dim_value = size
            self._probing[shape] = plan.compile_graph(model, self.built.lowering, self._toolchain)
        with closing(static_engine(self._toolchain.library, self._probing[shape], inputs)) as engine:
            outputs, _ = engine.run((), inputs)
        return {name: outputs[tensor] for name, tensor in tensors.items()}


def _graph_of(engine: Engine) -> onnx.ModelProto:
    source = engine.onnx_path
    wanted = engine.description.model
    if not source.is_file() or sha256(source.read_bytes()) != engine.description.onnx_sha256:
        raise UserError(f"Reading the stages of {engine.path} needs {source}, as it was when the engine was built.")
    model, stored = read_onnx(source)
    if stored.precision == "int8":
        return Reduction(model, None, for_tensorrt=True).int8_without(wanted.float_layers)
    if wanted.precision == "int8":
        raise UserError(
            f"{engine.path} was calibrated as it was built. Build it from an INT8 export to read its stages."
        )
    return model if stored.precision == wanted.precision else to_fp16(model)
