"""The little of the CUDA driver that running an engine needs."""

import ctypes
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from deploy_rcnn.errors import UserError, require


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # compute capability times ten

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.capability / 10})"


def _driver() -> Any:
    return require("cuda.bindings.driver", "Using a GPU", "pip install cuda-bindings")


def call(function: str, *arguments: Any) -> Any:
    """The driver's functions return a status, and then their result if they have one."""
    status, *results = getattr(_driver(), function)(*arguments)
    if int(status):
        raise UserError(f"CUDA failed in {function}: {status.name}.")
    return results[0] if results else None


def find_gpu() -> Gpu | None:
    """The first visible GPU. CUDA_VISIBLE_DEVICES chooses another."""
    try:
        call("cuInit", 0)
        device, attribute = call("cuDeviceGet", 0), _driver().CUdevice_attribute
    except (UserError, RuntimeError):  # the latter where there is no driver at all
        return None
    major = call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    return Gpu(call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode(), 10 * major + minor)


@dataclass(frozen=True)
class Buffer:
    """Device memory, and pinned host memory of the same size."""

    device: int
    host: int

    def view(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        memory = (ctypes.c_byte * (math.prod(shape) * dtype.itemsize)).from_address(self.host)
        return np.ctypeslib.as_array(memory).view(dtype).reshape(shape)


class Stream:
    """A CUDA stream that owns its buffers and graphs. Use it inside `current()`."""

    def __init__(self) -> None:
        self._device = call("cuDeviceGet", 0)
        self._context = call("cuDevicePrimaryCtxRetain", self._device)  # the one that TensorRT and PyTorch use
        with self.current():
            self.handle = int(call("cuStreamCreate", _driver().CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        self._owned: list[tuple[str, Any]] = [("cuStreamDestroy", self.handle)]

    @contextmanager
    def current(self) -> Iterator[None]:
        """A context belongs to a thread, and any thread may call."""
        call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")

    def allocate(self, size: int) -> Buffer:
        device = int(call("cuMemAlloc", size))
        self._owned.append(("cuMemFree", device))
        host = int(call("cuMemAllocHost", size))
        self._owned.append(("cuMemFreeHost", host))
        return Buffer(device, host)

    def upload(self, buffer: Buffer, size: int) -> None:
        call("cuMemcpyHtoDAsync", buffer.device, buffer.host, size, self.handle)

    def download(self, buffer: Buffer, size: int) -> None:
        call("cuMemcpyDtoHAsync", buffer.host, buffer.device, size, self.handle)

    def wait(self) -> None:
        call("cuStreamSynchronize", self.handle)

    def capture(self, enqueue: Callable[[], None]) -> Callable[[], None] | None:
        """A function that replays `enqueue` as one CUDA graph; or None if its work cannot be recorded."""
        call("cuStreamBeginCapture", self.handle, _driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            try:
                enqueue()
            finally:
                graph = call("cuStreamEndCapture", self.handle)
                self._owned.append(("cuGraphDestroy", graph))
            executable = call("cuGraphInstantiate", graph, 0)
        except UserError:
            return None
        self._owned.append(("cuGraphExecDestroy", executable))
        return lambda: call("cuGraphLaunch", executable, self.handle)

    def close(self) -> None:
        with self.current():
            for function, handle in reversed(self._owned):
                call(function, handle)
        call("cuDevicePrimaryCtxRelease", self._device)
