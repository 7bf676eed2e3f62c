"""The TensorRT backend, for full TensorRT and for TensorRT-RTX."""

import importlib
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from deploy_rcnn import contract
from deploy_rcnn.errors import UserError, require
from deploy_rcnn.runtime.backend import Arrays, Backend
from deploy_rcnn.runtime.cuda import Gpu, find_gpu
from deploy_rcnn.runtime.engine_file import LIBRARY_NAMES, Engine, Shape, Shapes
from deploy_rcnn.runtime.feeder import Feeder, Program
from deploy_rcnn.runtime.installation import find_installation
from deploy_rcnn.runtime.loaded_engine import CannotLoad, InputShapes, LoadedEngine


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


def _feeder_for(
    trt: Any, plan: bytes, gpu: Gpu, load: Callable[[LoadedEngine, Any], Program], with_host_code: bool = False
) -> Feeder:
    """A feeder that owns the loaded plan."""
    feeder = Feeder(lambda key: load(loaded, key))
    with ExitStack() as on_failure:
        on_failure.callback(feeder.close)
        with feeder.stream.current():
            loaded = LoadedEngine(trt, plan, feeder.stream, gpu, with_host_code)
        feeder.owned.callback(loaded.close)
        on_failure.pop_all()
    return feeder


def static_engine(library: str, plan: bytes, inputs: Arrays) -> Feeder:
    """Any plan, at the shapes of `inputs`. Its `run` takes any key."""
    if (gpu := find_gpu()) is None:
        raise UserError("Running an engine needs an NVIDIA GPU, and none is usable here.")
    shapes = {name: x.shape for name, x in inputs.items()}
    trt = importlib.import_module(library)
    return _feeder_for(trt, plan, gpu, lambda loaded, _key: loaded.program(0, shapes, shapes, shapes))


def _inputs(shape: Shape) -> InputShapes:
    return {contract.IMAGES: (*shape, 3), contract.IMAGE_SIZES: (shape[0], 2)}


def _load(shapes: Shapes, loaded: LoadedEngine, shape: Shape) -> Program:
    index = shapes.profile_for((shape[1], shape[2]))
    smallest, largest = shapes.profiles[index]
    return loaded.program(index, _inputs(smallest), _inputs(largest), _inputs(shape))


class TensorRTBackend(Backend):
    def __init__(self, engine: Engine, stages: bool = False) -> None:
        """`stages` is for an engine that was built with the stages as outputs."""
        self.built = built = engine.description
        super().__init__(built.model, stages, built.batch, built.shapes.accepted_sizes)
        trt: Any = require(built.library, f"Running {engine.path}", find_installation().install_command(built.library))
        if (gpu := find_gpu()) is None:
            raise UserError(
                f"Running {engine.path} needs an NVIDIA GPU, and none is usable here. {engine.onnx_path} runs on a CPU."
            )
        self.gpu = gpu.name
        try:
            self._feeder = _feeder_for(trt, engine.plan, gpu, partial(_load, built.shapes), built.version_compatible)
        except CannotLoad as error:
            cause = f"TensorRT cannot load {engine.path}. {error} Try: {engine.rebuild_command}"
            raise UserError(mismatch(engine, trt.__version__, gpu) or cause) from error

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
