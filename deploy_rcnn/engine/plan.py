"""From an ONNX model to a TensorRT plan, through Polygraphy."""

import importlib
from collections.abc import Sequence
from typing import Any

import onnx

from deploy_rcnn import contract
from deploy_rcnn.engine.lowering import PLUGINS, lower, with_static_inputs
from deploy_rcnn.engine.toolchain import RTX_CAPABILITIES, NoTensorRT, Toolchain
from deploy_rcnn.errors import UserError
from deploy_rcnn.files import cache_file
from deploy_rcnn.progress import Progress, silent
from deploy_rcnn.runtime.engine_file import TENSORRT_RTX, EngineDescription, Shape
from deploy_rcnn.runtime.installation import find_installation
from deploy_rcnn.runtime.loaded_engine import tensorrt_logger

Profile = dict[str, tuple[Shape, Shape]]
"""The smallest and the largest shape of each input."""


class BuildFailed(UserError):
    """TensorRT refused the graph."""


def build_plan(
    model: onnx.ModelProto, wanted: EngineDescription, toolchain: Toolchain, progress: Progress = silent
) -> bytes:
    """The plan of a detector."""
    profiles: list[Profile] = [
        {contract.IMAGES: ((*low, 3), (*high, 3)), contract.IMAGE_SIZES: ((low[0], 2), (high[0], 2))}
        for low, high in wanted.shapes.profiles
    ]
    return compile_graph(with_static_inputs(model, wanted.shapes), wanted.lowering, toolchain, profiles, progress)


def compile_graph(
    model: onnx.ModelProto,
    lowering: str,
    toolchain: Toolchain,
    profiles: Sequence[Profile] = ({},),
    progress: Progress = silent,
) -> bytes:
    """Lower any graph and build it, strongly typed and without TF32."""
    import polygraphy.config
    from polygraphy.exception import PolygraphyException
    from polygraphy.logger import G_LOGGER

    # Polygraphy binds to a library when its backend is first imported.
    polygraphy.config.USE_TENSORRT_RTX = toolchain.library == TENSORRT_RTX
    from polygraphy.backend import trt as backend

    trt: Any = importlib.import_module(toolchain.library)
    logger = backend.util.TRT_LOGGER = tensorrt_logger(trt)
    try:
        trt.Builder(logger)
    except TypeError as error:  # how the bindings report a null builder
        raise NoTensorRT(str(find_installation().why_tensorrt_does_not_start(toolchain.library))) from error
    lowered = lower(model, lowering, toolchain.plugin_capability)
    if lowering == PLUGINS:
        importlib.import_module("rcnn_plugins.registry")
    options: dict[str, Any] = {"profiles": [backend.Profile() for _ in profiles]}
    for profile, inputs in zip(options["profiles"], profiles, strict=True):
        for name, (smallest, largest) in inputs.items():
            profile.add(name, min=smallest, opt=largest, max=largest)
    options["progress_monitor"] = _monitor(trt, f"Building with {toolchain}", progress)
    options["load_timing_cache"] = cache = timing_cache_path(toolchain)
    try:
        with G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1):
            builder, network, _parser = backend.network_from_onnx_bytes(
                lowered.SerializeToString(), strongly_typed=True
            )
            config = _config(trt, toolchain, options)(builder, network)
            config.clear_flag(trt.BuilderFlag.TF32)
            if toolchain.library == TENSORRT_RTX:  # or it may allocate as it runs, which a CUDA graph cannot hold
                config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
            return bytes(backend.engine_bytes_from_network((builder, network), config, save_timing_cache=cache))
    except PolygraphyException as error:
        raise BuildFailed(f"{toolchain} could not build the engine. {logger.take_errors()} {error}") from error
    finally:
        progress(f"Building with {toolchain}", 1)


def _config(trt: Any, toolchain: Toolchain, options: dict[str, Any]) -> Any:
    if toolchain.library != TENSORRT_RTX:
        from polygraphy.backend.trt import CreateConfig

        hardware = trt.HardwareCompatibilityLevel.AMPERE_PLUS if toolchain.other_gpu else None
        return CreateConfig(
            hardware_compatibility_level=hardware, version_compatible=toolchain.version_compatible, **options
        )
    from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

    if toolchain.gpu and not toolchain.other_gpu:
        return CreateConfigRTX(use_gpu=True, **options)
    capabilities = [toolchain.other_gpu] if toolchain.other_gpu else RTX_CAPABILITIES
    return CreateConfigRTX(compute_capabilities=[divmod(each, 10) for each in capabilities], **options)


def timing_cache_path(toolchain: Toolchain) -> str | None:
    """Where TensorRT's timings of kernels are kept between builds. TensorRT-RTX times none."""
    if toolchain.library == TENSORRT_RTX or not toolchain.gpu:
        return None
    path = cache_file(f"{toolchain.version} {toolchain.gpu.name}{' portable' if toolchain.other_gpu else ''}.timings")
    return str(path) if path else None


def _monitor(trt: Any, task: str, progress: Progress) -> Any:
    class Monitor(trt.IProgressMonitor):
        """TensorRT's phases nest. Each step of one is shared out among the steps of the phase within it."""

        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.phases: dict[str, list[int]] = {}
            self.done = 0.001

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            self.phases[name] = [0, max(steps, 1)]

        def phase_finish(self, name: str) -> None:
            self.phases.pop(name, None)

        def step_complete(self, name: str, step: int) -> bool:
            if name in self.phases:
                self.phases[name][0] = step + 1
            share = 0.0
            for finished, steps in reversed(self.phases.values()):
                share = (finished + share) / steps
            self.done = min(0.99, max(self.done, share))
            progress(task, self.done)
            return True

    progress(task, 0.001)
    return Monitor()
