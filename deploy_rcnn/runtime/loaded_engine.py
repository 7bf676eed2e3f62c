"""A plan on the GPU: TensorRT's runtime, the engine, and an execution context for each optimisation profile."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from deploy_rcnn.errors import UserError
from deploy_rcnn.files import cache_file, write_files
from deploy_rcnn.runtime.cuda import Gpu, Stream
from deploy_rcnn.runtime.engine_file import TENSORRT_RTX, Shape
from deploy_rcnn.runtime.feeder import DeviceArray, Program
from deploy_rcnn.runtime.installation import find_installation

log = logging.getLogger(__name__)

InputShapes = dict[str, Shape]


class CannotLoad(UserError):
    """TensorRT refused a plan."""


@cache
def tensorrt_logger(trt: Any) -> Any:
    """TensorRT gives the cause of a failure only to its logger, and keeps the first logger for the whole process."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            log.debug(message)
            if severity in (trt.ILogger.ERROR, trt.ILogger.INTERNAL_ERROR):
                self.errors.append(message)

        def take_errors(self) -> str:
            errors = self.errors
            self.errors = []
            return " ".join(" ".join(errors[:8]).split()) or "It gave no reason."

    return Logger()


class _Context:
    """One optimisation profile, with its inputs and outputs on the device at their largest shapes."""

    def __init__(self, trt: Any, context: Any, stream: Stream, largest: InputShapes) -> None:
        self._logger = tensorrt_logger(trt)
        self._stream = stream
        self._inputs = list(largest)
        self._context = context
        self._is_rtx = trt.__name__ == TENSORRT_RTX
        self._set_shapes(largest)
        self._tensors = {}
        engine = context.engine
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            shape = tuple(context.get_tensor_shape(name))
            dtype = np.dtype(trt.nptype(engine.get_tensor_dtype(name)))
            self._tensors[name] = tensor = DeviceArray(stream.allocate(math.prod(shape) * dtype.itemsize), shape, dtype)
            stream.zero(tensor.address, tensor.nbytes)
            _require(context.set_tensor_address(name, tensor.address), self._logger)

    def _set_shapes(self, shapes: InputShapes) -> None:
        for name, shape in shapes.items():
            _require(self._context.set_input_shape(name, shape), self._logger)

    def _enqueue(self) -> None:
        _require(self._context.execute_async_v3(self._stream.handle), self._logger)

    def program(self, shapes: InputShapes, static: bool) -> Program:
        """Within a range all shapes share the context, so they run without a CUDA graph, which would need its own."""

        def enqueue() -> None:
            self._set_shapes(shapes)
            self._enqueue()

        enqueue()  # the first run compiles and sets up what a graph must not record
        self._stream.wait()
        replay = self._capture() if static else None
        outputs = {k: replace(x, shape=tuple(self._context.get_tensor_shape(k))) for k, x in self._tensors.items()}
        inputs = {name: outputs.pop(name) for name in self._inputs}
        return Program(inputs, outputs, replay or (self._enqueue if static else enqueue), self, replay is not None)

    def _capture(self) -> Callable[[], None] | None:
        """None for an engine that waits for the host, as a Loop whose end depends on the data does."""
        if self._is_rtx and not self._context.is_stream_capturable(self._stream.handle):
            return None
        if not (replay := self._stream.capture(self._enqueue)):
            log.debug("This engine runs without a CUDA graph. %s", self._logger.take_errors())
        return replay

    def close(self) -> None:
        self._context = None


def _require(succeeded: bool, logger: Any) -> None:
    if not succeeded:
        raise UserError(f"TensorRT could not run the engine. {logger.take_errors()}")


class LoadedEngine:
    """Its contexts take turns on one stream, so one block of scratch memory serves them all."""

    def __init__(self, trt: Any, plan: bytes, stream: Stream, gpu: Gpu, with_host_code: bool = False) -> None:
        """`with_host_code` is for a version-compatible plan, which carries the runtime that it was built with."""
        self._trt = trt
        self._stream = stream
        self._logger = tensorrt_logger(trt)
        self._contexts: dict[int, _Context] = {}
        self._kernels: Any = None
        self._kernels_file: Path | None = None
        try:
            self._runtime = trt.Runtime(self._logger)
        except TypeError as error:  # how the bindings report a null runtime
            raise UserError(str(find_installation().why_tensorrt_does_not_start(trt.__name__))) from error
        if with_host_code:
            self._runtime.engine_host_code_allowed = True
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        if self._engine is None:
            self._runtime = None
            raise CannotLoad(self._logger.take_errors())
        self._scratch_bytes = self._engine.device_memory_size_v2
        self._scratch = stream.allocate(max(self._scratch_bytes, 1))
        self._allocation = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if trt.__name__ == TENSORRT_RTX:
            self._allocation = self._rtx_config(gpu)

    def _rtx_config(self, gpu: Gpu) -> Any:
        """TensorRT-RTX compiles its kernels here. Left to itself it would run slower stand-ins meanwhile, which a CUDA
        graph would keep for good, and compile again in every process."""
        config = self._engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(self._allocation)
        config.dynamic_shapes_kernel_specialization_strategy = self._trt.DynamicShapesKernelSpecializationStrategy.EAGER
        self._kernels = config.create_runtime_cache()
        self._kernels_file = cache_file(f"{self._trt.__version__} {gpu.name}.kernels")
        if self._kernels_file and self._kernels_file.is_file():
            self._kernels.deserialize(self._kernels_file.read_bytes())  # it refuses a damaged or outdated one
            self._logger.take_errors()
        config.set_runtime_cache(self._kernels)
        return config

    def program(self, profile: int, smallest: InputShapes, largest: InputShapes, shapes: InputShapes) -> Program:
        """The engine at `shapes`, in the profile of that number and range."""
        if profile not in self._contexts:
            context = self._engine.create_execution_context(self._allocation)
            _require(context and context.set_optimization_profile_async(profile, self._stream.handle), self._logger)
            context.set_device_memory(self._scratch, self._scratch_bytes)
            self._contexts[profile] = _Context(self._trt, context, self._stream, largest)
        program = self._contexts[profile].program(shapes, static=smallest == largest)
        if self._kernels_file:
            with suppress(UserError):  # the next start is only slower
                write_files({self._kernels_file: bytes(self._kernels.serialize())})
        return program

    def close(self) -> None:
        """In the order that TensorRT asks for: each object before the one that made it."""
        while self._contexts:
            self._contexts.popitem()[1].close()
        self._allocation = None
        self._kernels = None
        self._engine = None
        self._runtime = None
