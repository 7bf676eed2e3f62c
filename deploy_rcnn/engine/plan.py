"""From an ONNX model to a TensorRT plan, through Polygraphy."""

import importlib
from dataclasses import replace
from typing import Any

import onnx

from deploy_rcnn import contract
from deploy_rcnn.engine.lowering import PLUGINS, lower, with_static_inputs
from deploy_rcnn.engine.toolchain import Toolchain, find_toolchain
from deploy_rcnn.errors import UserError
from deploy_rcnn.files import sha256
from deploy_rcnn.runtime.engine_file import TENSORRT_RTX, Engine, EngineDescription
from deploy_rcnn.runtime.onnx_file import expose, read_onnx
from deploy_rcnn.runtime.tensorrt import TensorRTBackend, tensorrt_logger

RTX_CAPABILITIES = [(8, 0), (8, 6), (8, 9), (12, 0), (12, 1)]  # on 7.5 it has no FP32 matrix product


class BuildFailed(UserError):
    """TensorRT refused the graph."""


def build_plan(model: onnx.ModelProto, wanted: EngineDescription, toolchain: Toolchain) -> bytes:
    """The plan of a detector, with one static profile for each input size."""
    fixed = with_static_inputs(model, wanted.batch, wanted.input_sizes)
    shapes = [{contract.IMAGES: (wanted.batch, *size, 3)} for size in wanted.input_sizes]
    return compile_graph(fixed, wanted.lowering, toolchain, shapes)


def compile_graph(model: onnx.ModelProto, lowering: str, toolchain: Toolchain, shapes: list[dict[str, Any]]) -> bytes:
    """Lower any graph and build it, strongly typed and without TF32. Each item of `shapes` is a profile."""
    import polygraphy.config
    from polygraphy.exception import PolygraphyException
    from polygraphy.logger import G_LOGGER

    # Polygraphy binds to a library when its backend is first imported.
    polygraphy.config.USE_TENSORRT_RTX = toolchain.library == TENSORRT_RTX
    from polygraphy.backend import trt as backend

    trt: Any = importlib.import_module(toolchain.library)
    logger = backend.util.TRT_LOGGER = tensorrt_logger(trt)
    lowered = lower(model, lowering, toolchain.gpu.capability if toolchain.gpu else None)
    if lowering == PLUGINS:
        importlib.import_module("rcnn_plugins.registry")
    profiles = [backend.Profile() for _ in shapes]
    for profile, inputs in zip(profiles, shapes, strict=True):
        for name, shape in inputs.items():
            profile.add(name, min=shape, opt=shape, max=shape)
    try:
        with G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1):
            builder, network, _parser = backend.network_from_onnx_bytes(
                lowered.SerializeToString(), strongly_typed=True
            )
            config = _config(toolchain, profiles)(builder, network)
            config.clear_flag(trt.BuilderFlag.TF32)
            return bytes(backend.engine_bytes_from_network((builder, network), config))
    except PolygraphyException as error:
        raise BuildFailed(f"{toolchain} could not build the engine. {logger.take_errors()} {error}") from error


def _config(toolchain: Toolchain, profiles: list[Any]) -> Any:
    if toolchain.library != TENSORRT_RTX:
        from polygraphy.backend.trt import CreateConfig

        return CreateConfig(profiles=profiles)
    from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

    capabilities = None if toolchain.gpu else RTX_CAPABILITIES
    return CreateConfigRTX(use_gpu=bool(toolchain.gpu), compute_capabilities=capabilities, profiles=profiles)


def open_stages(engine: Engine) -> TensorRTBackend:
    """An engine has no inner tensors to read, so this builds its twin, with the stages as outputs."""
    source, toolchain = engine.onnx_path, find_toolchain()
    if not source.is_file() or sha256(source.read_bytes()) != engine.description.onnx_sha256:
        raise UserError(f"Reading the stages of {engine.path} needs {source}, as it was when the engine was built.")
    model, description = read_onnx(source)
    expose(model, contract.stage_names(description.levels))
    if toolchain.library != engine.description.library:
        raise UserError(f"{engine.path} was not built with {toolchain}. To read its stages: {engine.rebuild_command}")
    return TensorRTBackend(replace(engine, plan=build_plan(model, engine.description, toolchain)), stages=True)
