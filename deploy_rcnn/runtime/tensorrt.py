"""The TensorRT backend, for full TensorRT and for TensorRT-RTX."""

import logging
import threading
from collections.abc import Callable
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


class Profile:
    """One set of input shapes of an engine: its context, buffers and CUDA graph, each made once."""

    def __init__(self, trt: Any, engine: Any, stream: Stream, index: int, shapes: dict[str, tuple[int, ...]]) -> None:
        self.logger, self.stream, self.inputs = tensorrt_logger(trt), stream, list(shapes)
        self.context = engine.create_execution_context()
        self._check(self.context is not None and self.context.set_optimization_profile_async(index, stream.handle))
        for name, shape in shapes.items():
            self._check(self.context.set_input_shape(name, shape))
        self.buffers, self.arrays = {}, {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            shape, dtype = (
                tuple(self.context.get_tensor_shape(name)),
                np.dtype(trt.nptype(engine.get_tensor_dtype(name))),
            )
            self.buffers[name] = stream.allocate(int(np.prod(shape)) * dtype.itemsize)
            self.arrays[name] = self.buffers[name].view(shape, dtype)
            self.arrays[name].fill(0)
            self._check(self.context.set_tensor_address(name, self.buffers[name].device))

        # The first run sets things up that a graph must not record.
        self._enqueue()
        stream.wait()
        self.launch: Callable[[], None] = stream.capture(self._enqueue) or self._enqueue
        if self.launch == self._enqueue:  # as with a Loop whose end depends on the data
            log.debug("This engine runs without a CUDA graph. %s", self.logger.take_errors())

    def _check(self, succeeded: bool) -> None:
        if not succeeded:
            raise UserError(f"TensorRT could not run the engine. {self.logger.take_errors()}")

    def _enqueue(self) -> None:
        for name in self.inputs:
            self.stream.upload(self.buffers[name], self.arrays[name].nbytes)
        self._check(self.context.execute_async_v3(self.stream.handle))
        for name in self.arrays.keys() - self.inputs:
            self.stream.download(self.buffers[name], self.arrays[name].nbytes)

    def run(self, inputs: Arrays) -> Arrays:
        """An input may have fewer rows than its static shape. The rest are zero: in a batch, empty images."""
        for name, rows in inputs.items():
            self.arrays[name][: len(rows)] = rows
            self.arrays[name][len(rows) :] = 0
        self.launch()
        self.stream.wait()
        return {name: array.copy() for name, array in self.arrays.items() if name not in self.inputs}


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
        self._lock = threading.Lock()
        self._profiles: dict[Size, Profile] = {}
        with ExitStack() as on_failure:
            self._stream = Stream()
            on_failure.callback(self._stream.close)
            with self._stream.current():
                logger = tensorrt_logger(self._trt)
                self._runtime = self._trt.Runtime(logger)
                self._engine = self._runtime.deserialize_cuda_engine(engine.plan)
            if self._engine is None:
                cause = f"TensorRT cannot load {engine.path}. {logger.take_errors()} Try: {engine.rebuild_command}"
                raise UserError(mismatch(engine, self._trt.__version__, gpu) or cause)
            on_failure.pop_all()

    def infer(self, images: np.ndarray, image_sizes: np.ndarray) -> Arrays:
        size, batch = (images.shape[1], images.shape[2]), self.batch_size
        if size not in self.input_sizes:
            raise UserError(f"This engine takes inputs of {list(self.input_sizes)}, not {size}.")
        with self._lock, self._stream.current():
            if size not in self._profiles:
                shapes: dict = {contract.IMAGES: (batch, *size, 3), contract.IMAGE_SIZES: (batch, 2)}
                index = self.input_sizes.index(size)
                self._profiles[size] = Profile(self._trt, self._engine, self._stream, index, shapes)
            parts = [
                self._profiles[size].run({contract.IMAGES: images[rows], contract.IMAGE_SIZES: image_sizes[rows]})
                for rows in (slice(start, start + batch) for start in range(0, len(images), batch))
            ]
        return {name: np.concatenate([part[name] for part in parts])[: len(images)] for name in self.output_names}

    def close(self) -> None:
        with self._lock:
            if self._engine is not None:
                with self._stream.current():
                    for profile in self._profiles.values():
                        profile.context = None  # TensorRT wants contexts gone before their engine
                    self._profiles, self._engine = {}, None
                self._stream.close()
