"""The TensorRT backend, for full TensorRT and for TensorRT-RTX."""

import logging
import math
from contextlib import ExitStack
from functools import cache
from typing import Any

import numpy as np

from deploy_rcnn import contract
from deploy_rcnn.config import Size
from deploy_rcnn.errors import UserError, require
from deploy_rcnn.runtime.backend import Arrays, Backend
from deploy_rcnn.runtime.cuda import Gpu, Stream, find_gpu
from deploy_rcnn.runtime.engine_file import INSTALL_COMMANDS, LIBRARY_NAMES, Engine
from deploy_rcnn.runtime.feeder import DeviceArray, Feeder, Program

log = logging.getLogger(__name__)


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
            errors, self.errors = self.errors, []
            return " ".join(" ".join(errors[:8]).split()) or "It gave no reason."

    return Logger()


def mismatch(engine: Engine, version: str, gpu: Gpu) -> str | None:
    """The message for an engine that was built for another TensorRT or GPU."""
    built, name = engine.description, LIBRARY_NAMES[engine.description.library]
    if built.library_version == version and (built.gpu is None or built.gpu.capability == gpu.capability):
        return None
    return (
        f"{engine.path} was built with {name} {built.library_version} for {built.gpu or 'RTX 30 and later'}, and this "
        f"machine has {name} {version} and {gpu}. Rebuild it here: {engine.rebuild_command}"
    )


def load_profile(trt: Any, engine: Any, stream: Stream, index: int, shapes: dict[str, tuple[int, ...]]) -> Program:
    """One set of input shapes of an engine, with a context, device memory and a CUDA graph of its own."""
    logger = tensorrt_logger(trt)

    def check(succeeded: bool) -> None:
        if not succeeded:
            raise UserError(f"TensorRT could not run the engine. {logger.take_errors()}")

    context = engine.create_execution_context()
    check(context is not None and context.set_optimization_profile_async(index, stream.handle))
    for name, shape in shapes.items():
        check(context.set_input_shape(name, shape))
    tensors = {}
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        shape, dtype = tuple(context.get_tensor_shape(name)), np.dtype(trt.nptype(engine.get_tensor_dtype(name)))
        tensors[name] = DeviceArray(stream.allocate(math.prod(shape) * dtype.itemsize), shape, dtype)
        stream.zero(tensors[name].address, tensors[name].nbytes)
        check(context.set_tensor_address(name, tensors[name].address))

    def enqueue() -> None:
        check(context.execute_async_v3(stream.handle))

    enqueue()  # the first run sets things up that a graph must not record
    stream.wait()
    if not (replay := stream.capture(enqueue)):  # as with a Loop whose end depends on the data
        log.debug("This engine runs without a CUDA graph. %s", logger.take_errors())
    inputs = {name: tensors.pop(name) for name in shapes}
    return Program(inputs, tensors, replay or enqueue, context, is_graph=replay is not None)


class TensorRTBackend(Backend):
    def __init__(self, engine: Engine, stages: bool = False) -> None:
        """`stages` is for an engine that was built with the stages as outputs."""
        built = engine.description
        super().__init__(built.model, stages, built.batch, built.input_sizes)
        self._trt: Any = require(built.library, f"Running {engine.path}", INSTALL_COMMANDS[built.library])
        if (gpu := find_gpu()) is None:
            raise UserError(
                f"Running {engine.path} needs an NVIDIA GPU, and none is usable here. {engine.onnx_path} runs on a CPU."
            )
        self.gpu = gpu.name
        self._feeder = Feeder(self._load_profile)
        with ExitStack() as on_failure:
            on_failure.callback(self._feeder.close)
            with self._feeder.stream.current():
                logger = tensorrt_logger(self._trt)
                self._runtime = self._trt.Runtime(logger)
                self._engine = self._runtime.deserialize_cuda_engine(engine.plan)
            if self._engine is None:
                cause = f"TensorRT cannot load {engine.path}. {logger.take_errors()} Try: {engine.rebuild_command}"
                raise UserError(mismatch(engine, self._trt.__version__, gpu) or cause)
            on_failure.pop_all()

    def _load_profile(self, size: Size) -> Program:
        shapes: dict = {contract.IMAGES: (self.batch_size, *size, 3), contract.IMAGE_SIZES: (self.batch_size, 2)}
        return load_profile(self._trt, self._engine, self._feeder.stream, self.input_sizes.index(size), shapes)

    def infer(self, images: np.ndarray, image_sizes: np.ndarray) -> Arrays:
        return self.timed_infer(images, image_sizes)[0]

    def timed_infer(self, images: np.ndarray, image_sizes: np.ndarray) -> tuple[Arrays, float]:
        size, batch = (images.shape[1], images.shape[2]), self.batch_size
        if size not in self.input_sizes:
            raise UserError(f"This engine takes inputs of {list(self.input_sizes)}, not {size}.")
        parts = [
            self._feeder.run(size, {contract.IMAGES: images[rows], contract.IMAGE_SIZES: image_sizes[rows]})
            for rows in (slice(start, start + batch) for start in range(0, len(images), batch))
        ]
        outputs = {name: np.concatenate([part[name] for part, _ in parts])[: len(images)] for name in self.output_names}
        return outputs, sum(seconds for _, seconds in parts)

    def close(self) -> None:
        self._feeder.close()  # TensorRT wants the contexts gone before their engine
        self._engine = None
