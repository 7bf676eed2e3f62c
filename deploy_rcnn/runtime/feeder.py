"""Keeping a GPU busy, for TensorRT and PyTorch alike.

All computing goes on one stream. Each call under way has a lane: pinned memory, a staging area on the device, and a
stream for its upload. So one call's pixels travel, and its work is queued, while the other's computes.
"""

import math
import queue
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import finalize

import numpy as np

from deploy_rcnn.errors import UserError
from deploy_rcnn.process import ForkSafeLock, without_garbage_collection
from deploy_rcnn.runtime.backend import LANES, Arrays
from deploy_rcnn.runtime.cuda import Stream, host_view

CAPTURE_LOCK = ForkSafeLock()
"""Held while a CUDA graph is captured, and while a model's memory is freed, which would break a capture."""


@contextmanager
def undisturbed() -> Iterator[None]:
    """For a capture. The garbage collector stays off too, since it may free another model's graphs at any moment."""
    with CAPTURE_LOCK, without_garbage_collection():
        yield


@dataclass(frozen=True)
class DeviceArray:
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Program:
    """A network at one set of shapes, with its inputs and outputs at fixed addresses."""

    inputs: dict[str, DeviceArray]
    outputs: dict[str, DeviceArray]
    launch: Callable[[], None]  # queues it on the feeder's stream
    owner: Any  # what keeps its memory alive
    is_graph: bool = True


class _Lane:
    def __init__(self, device: int) -> None:
        self.stream = Stream(device)
        with self.stream.current():
            self.started, self.computed, self.finished = (self.stream.new_event() for _ in range(3))
        self._blocks: dict[tuple[str, bool], tuple[int, int]] = {}

    def memory(self, name: str, size: int, pinned: bool) -> int:
        """The address of this lane's block for a tensor. Blocks grow by doubling, and serve every shape."""
        address, room = self._blocks.get((name, pinned), (0, 0))
        if size > room:
            room = max(size, 2 * room)
            address = (self.stream.allocate_pinned if pinned else self.stream.allocate)(room)
            self._blocks[name, pinned] = address, room
        return address

    def stage(self, name: str, rows: np.ndarray, like: DeviceArray) -> int:
        host = self.memory(name, like.nbytes, pinned=True)
        device = self.memory(name, like.nbytes, pinned=False)
        view = host_view(host, like.shape, like.dtype)
        view[: len(rows)] = rows
        view[len(rows) :] = 0
        self.stream.copy(device, host, like.nbytes)
        return device


def _release(stream: Stream, owned: ExitStack, lanes: list[_Lane]) -> None:
    """The streams go last: TensorRT's objects need theirs, and the primary context, while they are destroyed."""
    with CAPTURE_LOCK, ExitStack() as streams:
        for each in (stream, *(lane.stream for lane in lanes)):
            streams.callback(each.close)
        with stream.current():
            owned.close()


class Feeder:
    """It frees all that it holds when it is closed, or else when it is collected."""

    def __init__(self, load: Callable[[Any], Program], device: int = 0, stream: int | None = None) -> None:
        """`load` makes the program for a key, the first time that `run` is given that key."""
        self.stream = Stream(device, stream)
        self._load = load
        self.programs: dict[Hashable, Program] = {}
        self.owned = ExitStack()  # released before the streams; nothing in it may refer to the feeder
        self.lock = threading.RLock()  # held while work is put on `stream`
        self._closed = False
        lanes = [_Lane(device) for _ in range(LANES)]
        self._lanes: queue.SimpleQueue[_Lane] = queue.SimpleQueue()
        for lane in lanes:
            self._lanes.put(lane)
        self._release = finalize(self, _release, self.stream, self.owned, lanes)
        self._release.atexit = False

    def run(self, key: Hashable, inputs: Arrays) -> tuple[Arrays, float]:
        """The outputs, and the seconds that the GPU spent on the network.

        An input may have fewer rows than its static shape. The rest are zero: in a batch, empty images.
        """
        lane = self._lanes.get()
        try:
            if self._closed:
                raise UserError("This model is closed.")
            with self.stream.current():
                return self._run(lane, key, inputs)
        finally:
            self._lanes.put(lane)

    def _run(self, lane: _Lane, key: Hashable, inputs: Arrays) -> tuple[Arrays, float]:
        with self.lock:
            if key not in self.programs:
                with undisturbed():
                    self.programs[key] = self._load(key)
        program = self.programs[key]
        stream = self.stream
        staged = {name: lane.stage(name, inputs[name], like) for name, like in program.inputs.items()}
        landing = {name: lane.memory(name, like.nbytes, pinned=True) for name, like in program.outputs.items()}
        lane.stream.wait()
        with self.lock:
            for name, tensor in program.inputs.items():
                stream.copy(tensor.address, staged[name], tensor.nbytes)
            stream.record(lane.started)
            program.launch()
            stream.record(lane.computed)
            for name, tensor in program.outputs.items():
                stream.copy(landing[name], tensor.address, tensor.nbytes)
            stream.record(lane.finished)
        stream.wait_for(lane.finished)
        outputs = {name: host_view(landing[name], x.shape, x.dtype).copy() for name, x in program.outputs.items()}
        return outputs, stream.seconds_between(lane.started, lane.computed)

    def close(self) -> None:
        """Waits for the calls under way."""
        with self.lock:
            closed = self._closed
            self._closed = True
        if closed:
            return
        lanes = [self._lanes.get() for _ in range(LANES)]
        try:
            with CAPTURE_LOCK:
                self.programs.clear()
                self._release()
        finally:
            for lane in lanes:
                self._lanes.put(lane)
