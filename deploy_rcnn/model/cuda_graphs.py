"""The PyTorch model as one CUDA graph for each shape of input."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from deploy_rcnn import contract
from deploy_rcnn.model.backend import TorchBackend, find_device, require_finite
from deploy_rcnn.model.faster_rcnn import FasterRCNN
from deploy_rcnn.ops.roi_align import runs_as_kernel
from deploy_rcnn.runtime.backend import Arrays, timed
from deploy_rcnn.runtime.feeder import DeviceArray, Feeder, Program, undisturbed

log = logging.getLogger(__name__)

MAX_GRAPHS = 32  # further shapes are launched one kernel at a time
CAPTURE_TRIES = 3  # for each shape: a capture also fails when memory is short, or another library disturbs it


class NotRecordable(Exception):
    """Some layer waits for the host."""


class Recorder:
    """A stream, and one pool of memory for all its graphs. That is safe as each one's outputs leave before the next."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self.device_index = self.stream.device.index
        self.handle = self.stream.cuda_stream

    def record(self, work: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        """What `work` returned, and a function that queues it again, to refill those tensors."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self.stream.device)  # weights and inputs were written on another stream
        with torch.cuda.stream(self.stream):
            work()  # compiles the kernels, and lets cuDNN plan
            try:
                with undisturbed(), torch.cuda.graph(graph, self._pool, self.stream, capture_error_mode="thread_local"):
                    result = work()
            except RuntimeError as error:
                self._pool = torch.cuda.graph_pool_handle()  # PyTorch may count this one as still being captured into
                raise NotRecordable(str(error)) from error

        def replay() -> None:
            with torch.cuda.stream(self.stream):
                graph.replay()

        return result, replay


def _address(tensor: torch.Tensor) -> DeviceArray:
    return DeviceArray(tensor.data_ptr(), tuple(tensor.shape), np.dtype(str(tensor.dtype).removeprefix("torch.")))


class GraphedBackend(TorchBackend):
    def __init__(self, model: FasterRCNN, device: str | None = None, precision: str = "fp32") -> None:
        super().__init__(model, device, precision=precision)
        self._recorder = Recorder(self.device)
        self._failures: Counter[tuple[int, ...]] = Counter()
        self.feeder = Feeder(self._record, self._recorder.device_index, self._recorder.handle)
        self._lock = self.feeder.lock

    def _record(self, shape: tuple[int, ...]) -> Program:
        images = torch.zeros(shape, dtype=torch.uint8, device=self.device)
        image_sizes = torch.tensor([shape[1:3]] * shape[0], dtype=torch.int32, device=self.device)
        (outputs, anchors), replay = self._recorder.record(lambda: self.forward(images, image_sizes))
        inputs = {contract.IMAGES: _address(images), contract.IMAGE_SIZES: _address(image_sizes)}
        addresses = {name: _address(tensor) for name, tensor in outputs.items()}
        return Program(inputs, addresses, replay, owner=(images, image_sizes, outputs, anchors))

    def infer(self, images: np.ndarray, image_sizes: np.ndarray) -> Arrays:
        return self.timed_infer(images, image_sizes)[0]

    def timed_infer(self, images: np.ndarray, image_sizes: np.ndarray) -> tuple[Arrays, float]:
        may_record = len(self.feeder.programs) < MAX_GRAPHS and self._failures[images.shape] < CAPTURE_TRIES
        if images.shape in self.feeder.programs or may_record:
            try:
                inputs = dict(zip(contract.INPUTS, (images, image_sizes), strict=True))
                outputs, seconds = self.feeder.run(images.shape, inputs)
                return require_finite(outputs, self.description), seconds
            except NotRecordable as error:
                self._failures[images.shape] += 1
                if self._failures[images.shape] == CAPTURE_TRIES:
                    log.warning("This model cannot be a CUDA graph at this size, so it runs more slowly. %s", error)
        return timed(super().infer, images, image_sizes)

    def close(self) -> None:
        self.feeder.close()
        super().close()


def open_model(
    model: FasterRCNN, device: str | None = None, stages: bool = False, precision: str = "fp32"
) -> TorchBackend:
    """As CUDA graphs where every op is a kernel, since no step then waits for the host."""
    config = model.description.config
    place = find_device(device)
    kernels = config.pooling == "align" and runs_as_kernel(place, len(config.crop_strides), config.pyramid_width)
    if place.type == "cuda" and kernels and not stages:
        return GraphedBackend(model, device, precision)
    return TorchBackend(model, device, stages, precision)
