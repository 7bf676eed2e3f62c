"""The TensorRT backend, for full TensorRT and for TensorRT-RTX."""

import importlib
import logging
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from deploy_rcnn import contract
from deploy_rcnn.errors import UserError, require
from deploy_rcnn.runtime.backend import Arrays, Backend
from deploy_rcnn.runtime.cuda import Gpu, Stream, find_gpu
from deploy_rcnn.runtime.engine_file import INSTALL_COMMANDS, LIBRARY_NAMES, Engine, Shape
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
            errors = self.errors
            self.errors = []
            return " ".join(" ".join(errors[:8]).split()) or "It gave no reason."

    return Logger()


def mismatch(engine: Engine, version: str, gpu: Gpu) -> str | None:
    """The message for an engine that was built for another TensorRT or GPU."""
    built = engine.description
    name = LIBRARY_NAMES[engine.description.library]
    target = Gpu("another GPU", built.for_gpu) if built.for_gpu else built.gpu
    if built.library_version == version and (target is None or target.capability == gpu.capability):
        return None
    return (
        f"{engine.path} was built with {name} {built.library_version} for {target or 'RTX 30 and later'}, and this "
        f"machine has {name} {version} and {gpu}. Rebuild it here: {engine.rebuild_command}"
    )


class Context:
    """One optimisation profile of an engine, with device memory for its largest shapes."""

    def __init__(self, trt: Any, engine: Any, stream: Stream, index: int, largest: dict[str, Shape]) -> None:
        self._logger = tensorrt_logger(trt)
        self._stream = stream
        self._inputs = list(largest)
        self._context = engine.create_execution_context()
        self._check(self._context is not None and self._context.set_optimization_profile_async(index, stream.handle))
        self._set_shapes(largest)
        self._tensors = {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            shape = tuple(self._context.get_tensor_shape(name))
            dtype = np.dtype(trt.nptype(engine.get_tensor_dtype(name)))
            self._tensors[name] = tensor = DeviceArray(stream.allocate(math.prod(shape) * dtype.itemsize), shape, dtype)
            stream.zero(tensor.address, tensor.nbytes)
            self._check(self._context.set_tensor_address(name, tensor.address))

    def _check(self, succeeded: bool) -> None:
        if not succeeded:
            raise UserError(f"TensorRT could not run the engine. {self._logger.take_errors()}")

    def _set_shapes(self, shapes: dict[str, Shape]) -> None:
        for name, shape in shapes.items():
            self._check(self._context.set_input_shape(name, shape))

    def _enqueue(self) -> None:
        self._check(self._context.execute_async_v3(self._stream.handle))

    def _program(self, launch: Callable[[], None], is_graph: bool) -> Program:
        outputs = {k: replace(x, shape=tuple(self._context.get_tensor_shape(k))) for k, x in self._tensors.items()}
        inputs = {name: outputs.pop(name) for name in self._inputs}
        return Program(inputs, outputs, launch, self, is_graph)

    def static_program(self) -> Program:
        self._enqueue()  # the first run sets things up that a graph must not record
        self._stream.wait()
        if not (replay := self._stream.capture(self._enqueue)):  # as with a Loop whose end depends on the data
            log.debug("This engine runs without a CUDA graph. %s", self._logger.take_errors())
        return self._program(replay or self._enqueue, replay is not None)

    def program_for(self, shapes: dict[str, Shape]) -> Program:
        """Within a range, all shapes share the context. A graph would need one for each."""

        def launch() -> None:
            self._set_shapes(shapes)
            self._enqueue()

        self._set_shapes(shapes)
        return self._program(launch, is_graph=False)


def static_engine(library: str, plan: bytes, inputs: Arrays) -> Feeder:
    """Any plan, at the shapes of `inputs`. Its `run` takes any key."""
    trt: Any = importlib.import_module(library)
    runtime = trt.Runtime(tensorrt_logger(trt))
    shapes = {name: x.shape for name, x in inputs.items()}

    def load(_key: object) -> Program:
        return Context(trt, runtime.deserialize_cuda_engine(plan), feeder.stream, 0, shapes).static_program()

    feeder = Feeder(load)
    return feeder


def _inputs(shape: Shape) -> dict[str, Shape]:
    return {contract.IMAGES: (*shape, 3), contract.IMAGE_SIZES: (shape[0], 2)}


class TensorRTBackend(Backend):
    def __init__(self, engine: Engine, stages: bool = False) -> None:
        """`stages` is for an engine that was built with the stages as outputs."""
        self.built = built = engine.description
        super().__init__(built.model, stages, built.batch, built.shapes.accepted_sizes)
        self._trt: Any = require(built.library, f"Running {engine.path}", INSTALL_COMMANDS[built.library])
        if (gpu := find_gpu()) is None:
            raise UserError(
                f"Running {engine.path} needs an NVIDIA GPU, and none is usable here. {engine.onnx_path} runs on a CPU."
            )
        self.gpu = gpu.name
        self._feeder = Feeder(self._load)
        self._contexts: dict[int, Context] = {}
        with ExitStack() as on_failure:
            on_failure.callback(self._feeder.close)
            with self._feeder.stream.current():
                logger = tensorrt_logger(self._trt)
                self._runtime = self._trt.Runtime(logger)
                if built.version_compatible:  # such a plan carries the runtime that it was built with
                    self._runtime.engine_host_code_allowed = True
                self._engine = self._runtime.deserialize_cuda_engine(engine.plan)
            if self._engine is None:
                cause = f"TensorRT cannot load {engine.path}. {logger.take_errors()} Try: {engine.rebuild_command}"
                raise UserError(mismatch(engine, self._trt.__version__, gpu) or cause)
            on_failure.pop_all()

    def _load(self, shape: Shape) -> Program:
        index = self.built.shapes.profile_for((shape[1], shape[2]))
        smallest, largest = self.built.shapes.profiles[index]
        if index not in self._contexts:
            self._contexts[index] = Context(self._trt, self._engine, self._feeder.stream, index, _inputs(largest))
        context = self._contexts[index]
        return context.static_program() if smallest == largest else context.program_for(_inputs(shape))

    def infer(self, images: np.ndarray, image_sizes: np.ndarray) -> Arrays:
        return self.timed_infer(images, image_sizes)[0]

    def timed_infer(self, images: np.ndarray, image_sizes: np.ndarray) -> tuple[Arrays, float]:
        size = (images.shape[1], images.shape[2])
        batch = self.batch_size
        if size not in self.input_sizes:
            raise UserError(f"This engine takes inputs of {list(self.input_sizes)}, not {size}.")
        parts = []
        for start in range(0, len(images), batch):
            inputs = {
                contract.IMAGES: images[start : start + batch],
                contract.IMAGE_SIZES: image_sizes[start : start + batch],
            }
            rows = max(len(inputs[contract.IMAGES]), self.built.min_batch or batch)
            parts.append(self._feeder.run((rows, *size), inputs))
        outputs = {name: np.concatenate([part[name] for part, _ in parts])[: len(images)] for name in self.output_names}
        return outputs, sum(seconds for _, seconds in parts)

    def close(self) -> None:
        self._feeder.close()
        self._contexts.clear()  # TensorRT wants them gone before their engine
        self._engine = None
